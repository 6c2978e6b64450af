"""Compares the engine's speed with the GPU's own matmul rate and memory bandwidth.

The model is an 8B-shaped Llama with random weights.

The benchmark needs only the engine's packages, so it runs with no Ray and no network.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.random_llama import SHAPES, Shape, write_model
from benchmarks.stepping import joint_rate, prefill_seconds, run_together
from benchmarks.tables import print_markdown
from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import open_model
from kvrelay.engine.device.devices import choose_device
from kvrelay.engine.factory import load_engine
from kvrelay.engine.sampling.params import SamplingParams

# For each variant: its description, and the settings in which it differs from the default.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "default": ("bf16", {}),
    "plain": (
        "No graphs or overlap",
        {"disable_cuda_graph": True, "overlap_schedule": "off"},
    ),
    "fp8": ("fp8 weights and KV", {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}),
    "q4_0": ("q4_0 weights", {"quantization": "q4_0"}),
}
_SETTLE_STEPS = 8  # Steps at the full batch that are not counted.
_CALLS = 10
_GREEDY = SamplingParams(1)
_SAMPLED = SamplingParams(1, temperature=0.8, top_p=0.95, repetition_penalty=1.1)


def measure_limits(shape: Shape, device: torch.device, rounds: int) -> tuple[float, float]:
    """The card's operations and bytes per second, each the best over methods and rounds."""

    def best(amount: int, work: Callable[[], object]) -> float:
        rates = []
        for _ in range(rounds + 1):
            started_s = time.perf_counter()
            for _ in range(_CALLS):
                work()
            if device.type == "cuda":
                torch.cuda.synchronize()
            rates.append(_CALLS * amount / (time.perf_counter() - started_s))
        return max(rates)

    side = 2 * shape.hidden
    left, right = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)
    source, copy = torch.ones(2, 8 * side * side, device=device)
    reading = best(source.nbytes, source.sum)
    copying = best(2 * source.nbytes, lambda: copy.copy_(source))
    return best(2 * side**3, lambda: left @ right.T), max(reading, copying)


def output_tokens(batch: int, args: argparse.Namespace) -> int:
    """The output length at which all `batch` streams decode together for `args.steps`.

    It allows for the tokens that the first streams generate while the last are prefilled.
    """
    chunks = -(-batch * args.context // EngineSettings().chunk_size(args.device))
    return int(chunks + 4 + _SETTLE_STEPS + args.steps)


def measure(variant: str, folder: Path, args: argparse.Namespace) -> list[float]:
    """Tokens per second of prefill, of greedy decode at each batch size, and of sampled decode."""
    most = max(args.batches)
    longest = args.context + output_tokens(most, args) + 32
    settings = EngineSettings(
        speculative_algorithm="off",
        device=args.device,
        max_total_tokens=2 * max(most * longest, args.prompts * (args.prompt_tokens + 32)),
        max_running_requests=max(most, args.prompts),
        **VARIANTS[variant][1],
    )
    engine, rng = load_engine(open_model(ModelSettings(str(folder))), settings), random.Random(0)

    def prompts(count: int, length: int) -> list[list[int]]:
        return [rng.choices(range(engine.info.vocab_size), k=length) for _ in range(count)]

    def prefill_rate() -> float:
        seconds = prefill_seconds(engine, prompts(args.prompts, args.prompt_tokens + 1))
        return float(args.prompts * args.prompt_tokens / seconds)

    def decode_rate(batch: int, params: SamplingParams) -> float:
        params = replace(params, max_new_tokens=output_tokens(batch, args))
        return joint_rate(run_together(engine, prompts(batch, args.context), params), _SETTLE_STEPS)

    cases = [*((batch, _GREEDY) for batch in args.batches), (most, _SAMPLED)]
    rates = [median(prefill_rate() for _ in range(args.rounds))]
    return rates + [median(decode_rate(*case) for _ in range(args.rounds)) for case in cases]


def parse_arguments() -> argparse.Namespace:
    style = argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only checks the path")
    add("--shape", choices=list(SHAPES), default="8b", help="8b takes 16 GB of $TMPDIR")
    add("--variants", choices=list(VARIANTS), nargs="+", default=list(VARIANTS), help="to run")
    add("--prompts", type=_count, default=8, help="that are prefilled together")
    add("--prompt-tokens", type=_count, default=2048, help="of each of those")
    add("--batches", type=_count, nargs="+", default=[1, 16, 64], help="of decode")
    add("--context", type=_count, default=1024, help="at which decode starts")
    add("--steps", type=_count, default=48, help="of decode that are timed, at least")
    add("--rounds", type=_count, default=3, help="the median round is reported")
    return parser.parse_args()


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def describe(
    variant: str, rates: list[float], operations: float, bandwidth: float, args: argparse.Namespace
) -> list[str]:
    """One row of the table. Its shares of the GPU's limits assume bf16 weights and KV."""
    shape, (title, settings), (prefill, *decode) = SHAPES[args.shape], VARIANTS[variant], rates
    if "quantization" in settings:
        return [title, *(f"{rate:,.0f}" for rate in rates)]
    share = prefill * shape.prefill_operations(args.prompt_tokens) / operations
    cells = [title, f"{prefill:,.0f} ({share:.0%})"]
    for batch, rate in zip([*args.batches, max(args.batches)], decode, strict=True):
        step_bytes = shape.decode_bytes(batch, args.context + output_tokens(batch, args) / 2)
        cells.append(f"{rate:,.0f} ({rate / batch * step_bytes / bandwidth:.0%})")
    return cells


def main() -> None:
    args = parse_arguments()
    try:
        shape, device = SHAPES[args.shape], choose_device(args.device)
    except ConfigError as error:
        sys.exit(str(error))
    operations, bandwidth = measure_limits(shape, device, args.rounds)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    title = f"{name}: {operations / 1e12:.3g} TFLOP/s in bf16, and {bandwidth / 1e9:,.0f} GB/s"
    print(title, flush=True)
    positions = max(args.prompt_tokens + 1, args.context) + output_tokens(max(args.batches), args)
    rows, failed = [], []
    with tempfile.TemporaryDirectory(prefix="kvrelay-") as folder:
        write_model(shape, positions, Path(folder), device)
        torch.cuda.empty_cache()
        for variant in args.variants:
            # Run each variant in its own process, the only sure way to get the GPU's memory back.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                outcome = process.submit(measure, variant, Path(folder), args)
                if error_of_variant := outcome.exception():
                    traceback.print_exception(error_of_variant)
                    failed.append(variant)
                    continue
            rows.append(describe(variant, outcome.result(), operations, bandwidth, args))
            print(*rows[-1], sep="  ", flush=True)
    headings = ["Engine", f"Prefill of {args.prompt_tokens:,} (of the matmul rate)"]
    headings += [f"Decode, batch {batch} (of the bandwidth)" for batch in args.batches]
    headings += [f"Batch {max(args.batches)}, sampled and penalized"]
    print_markdown(f"{title}. Tokens per second, decode from {args.context:,}:", headings, rows)
    if failed:
        sys.exit(f"not measured: {', '.join(failed)}")


if __name__ == "__main__":
    main()
