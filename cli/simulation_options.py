"""The flags that `kvrelay simulate` and `kvrelay plan` have in common."""

import argparse
import sys
from functools import partial
from pathlib import Path

from kvrelay.cli.output_files import check_writable
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import COUNT, LatencyTargets, number
from kvrelay.common.errors import ConfigError
from kvrelay.drills.load.traces import TraceRequest
from kvrelay.drills.simulator.costs import DEFAULT_BLOCKS
from kvrelay.drills.simulator.settings import SimulationSettings

WORKERS = number(int, 1, 1024)
POSITIVE = flag_type(number(float, 1e-6, 1e12))
_PLOT_KINDS = ("png", "svg", "pdf")


def add_shared_arguments(parser: argparse.ArgumentParser, *, needs_targets: bool) -> None:
    parser.add_argument(
        "trace", type=Path, metavar="TRACE", help="in Mooncake's, Qwen-Bailian's or Azure's format"
    )
    seconds = flag_type(number(float, 1e-3, 3600))
    add_target = partial(parser.add_argument, type=seconds, metavar="S", required=needs_targets)
    add_target("--ttft-target", help="seconds to the first token")
    add_target("--itl-target", help="longest gap between a stream's tokens, in seconds")
    add = partial(parser.add_argument, metavar="X")
    add(
        "--blocks",
        type=flag_type(number(int, 0)),
        help=f"512-token blocks of a worker's KV pool (default: by the costs, or {DEFAULT_BLOCKS})",
    )
    add(
        "--chunked-prefill-size",
        type=flag_type(COUNT),
        help="a fixed number of prompt tokens per step (default: what fits --itl-target)",
    )
    add(
        "--max-local-prefill-tokens",
        type=flag_type(number(int, 0)),
        help="decode computes just the prompts with up to this many uncached tokens",
    )
    add(
        "--max-running-requests",
        type=flag_type(COUNT),
        default=SimulationSettings.max_running_requests,
        help="requests that may hold pages on a worker (default: %(default)s)",
    )
    add("--speed", type=POSITIVE, default=1.0, help="how many times faster requests arrive")
    add("--plot", type=Path, help="draw the results into this .png, .svg or .pdf file")


def simulation_settings(args: argparse.Namespace) -> SimulationSettings:
    return SimulationSettings(
        LatencyTargets(args.ttft_target, args.itl_target),
        args.chunked_prefill_size,
        args.max_local_prefill_tokens,
        args.max_running_requests,
        speed=args.speed,
    )


def plot_kind(path: Path | None) -> str | None:
    """The image format of --plot. Raises if the file cannot be written."""
    if not path:
        return None
    if (kind := path.suffix[1:].lower()) not in _PLOT_KINDS:
        raise ConfigError(f"--plot must end in .{', .'.join(_PLOT_KINDS)}")
    check_writable(path)
    return kind


def warn_of_long_prompts(trace: list[TraceRequest], pool_blocks: int) -> None:
    if pool_blocks and (too_long := sum(len(request.blocks) > pool_blocks for request in trace)):
        print(
            f"{too_long} prompts are longer than a pool. A real worker would refuse them; "
            "here it keeps what fits. Raise --blocks.",
            file=sys.stderr,
        )
