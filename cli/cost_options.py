"""The flags that give `kvrelay simulate` and `kvrelay plan` the costs of a worker's steps."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import ModelSettings, number, one_of
from kvrelay.common.model.config import ModelConfig
from kvrelay.drills.load.traces import TraceRequest
from kvrelay.drills.planner.estimates import GPUS, estimate_costs, llama_8b
from kvrelay.drills.simulator.costs import CostModel

_DEFAULT_GPU = "H100"


def add_cost_arguments(parser: argparse.ArgumentParser) -> Callable[..., object]:
    """Returns a function that adds another source of costs, which excludes --costs and --gpu."""
    add = parser.add_argument
    add("--model", help="a folder, config.json, GGUF file or hub name (default: Llama 3.1 8B)")
    add("--tp-size", type=flag_type(number(int, 1, 256)), metavar="N", help="GPUs of each worker")
    add_source = parser.add_mutually_exclusive_group().add_argument
    add_source("--costs", type=Path, metavar="FILE", help="a file from `kvrelay bench --calibrate`")
    add_source(
        "--gpu",
        type=flag_type(lambda text: one_of(*GPUS)(text.upper())),
        help=f"or estimate the costs of --model on one of {', '.join(GPUS)}",
    )
    return add_source


def read_costs(args: argparse.Namespace, trace: list[TraceRequest]) -> CostModel:
    """The calibration of --costs, or else an estimate. Says on stderr what the costs stand for."""
    if args.costs:
        costs = CostModel.read(args.costs)
        blocks = costs.blocks if args.blocks is None else args.blocks
        note = f"taking {args.costs} as the costs of a {costs.device} worker with {blocks} blocks."
        print(note, file=sys.stderr)
        return costs
    gpu, tp_size = args.gpu or _DEFAULT_GPU, args.tp_size or 1
    model = _read_model(args.model) if args.model else llama_8b()
    costs = estimate_costs(model, gpu, tp_size)
    print(
        f"the costs are estimates, for {args.model or 'Llama 3.1 8B'} (--model) in 16 bits on "
        f"{tp_size} {gpu} (--gpu) per worker, from the GPU's published rates. Measure them "
        "with `kvrelay bench --calibrate FILE`, and give --costs FILE.",
        file=sys.stderr,
    )
    if too_long := sum(request.input_tokens >= model.max_context for request in trace):
        print(
            f"warning: {too_long} of {len(trace)} prompts are longer than the model's context of "
            f"{model.max_context} tokens allows. A real cluster would refuse them, but they are "
            "simulated as if they fitted.",
            file=sys.stderr,
        )
    return costs


def _read_model(name: str) -> ModelConfig:
    from kvrelay.common.model.source import open_model, read_config  # Slow to import.

    if name.endswith(".json"):
        return read_config(Path(name).expanduser())
    return open_model(ModelSettings(name)).config
