"""Measures each CPU kernel against the machine's one-thread limits, and its share of a step."""

import argparse
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from ctypes import CDLL
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from benchmarks.engine import step
from benchmarks.harness import MODEL, new_parser, print_table
from benchmarks.limits import Limits, measure_limits
from kvrelay.cache.layout import KVCacheSpec, pages_for
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import COUNT, EngineSettings, ModelSettings
from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.source import ModelSource, open_model
from kvrelay.engine.engine import Engine
from kvrelay.engine.factory import load_engine
from kvrelay.engine.kernels.base import Attention, AttentionInputs, Kernels, Linear
from kvrelay.engine.kernels.blocks import GGUF_FORMATS, Blocks
from kvrelay.engine.kernels.choose import cpu_kernels
from kvrelay.engine.kernels.cpu import kernels as cpu
from kvrelay.engine.kernels.cpu.library import load_library
from kvrelay.engine.kernels.cpu.quantized import PackedMatrix, QuantizedLinear
from kvrelay.engine.memory.pool import HostPool
from kvrelay.engine.sampling.cpu_kernel import draw_for
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.request import Request

PAGE, CHUNK = 16, 256
# The outputs and inputs of a layer of SmolLM2-1.7B. The 135M model's rows are too short for Q4_K.
LAYER_SHAPES = [(6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192)]
KERNELS = {
    "kv_linear": "Linear",
    "kv_quantized_linear": "Linear",
    "kv_attend": "Attention",
    "kv_store": "Store",
    "kv_rms_norm": "RMSNorm",
    "kv_silu_mul": "SiLU",
    "kv_replay": "Replayed layers",  # A small step runs all the kernels above in this one call.
    "kv_sample": "Sampler",
}
STEP_PARTS = [*dict.fromkeys(KERNELS.values())]


class Stopwatch:
    """A timer that wraps the C++ kernels, and adds up the time inside each."""

    def __init__(self) -> None:
        self._spent_s: defaultdict[str, float] = defaultdict(float)

    def load_library(self, path: Path) -> CDLL:
        library = load_library(path)
        for symbol, name in KERNELS.items():
            kernel = getattr(library, symbol)
            timed: Any = self._timed(name, kernel)
            timed.argtypes = kernel.argtypes  # A recording reads these.
            setattr(library, symbol, timed)
        return library

    def during(self, work: Callable[[], object]) -> dict[str, float]:
        self._spent_s.clear()
        work()
        return dict(self._spent_s)

    def _timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started_s = time.perf_counter()
            result = function(*arguments)
            self._spent_s[name] += time.perf_counter() - started_s
            return result

        return timed


@dataclass(frozen=True)
class KernelCase:
    """One kernel at one input size, to be timed.

    `work` calls the kernel `calls` times. Together those calls do `operations` floating-point
    operations and move `num_bytes`.
    """

    name: str
    work: Callable[[], object]
    calls: int
    operations: float
    num_bytes: float
    peak: float  # The machine's limit, in operations per second.
    cached: bool = False  # Whether a real step would find the kernel's data in the L2 cache.


def random_linear(kernels: cpu.CpuKernels, format_name: str, outputs: int, inputs: int) -> Linear:
    if format_name == "bf16":
        return kernels.linear(torch.randn(outputs, inputs).bfloat16(), None)
    block_inputs, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[format_name]]
    # Bytes in this range make every float16 scale an ordinary number.
    data = torch.randint(32, 64, (outputs, inputs // block_inputs, block_bytes), dtype=torch.uint8)
    matrix = PackedMatrix(kernels, outputs, [Blocks(format_name, block_inputs, data)])
    return QuantizedLinear(kernels, [matrix], None)


def linear_cases(
    kernels: cpu.CpuKernels, format_name: str, limits: Limits, mb: int
) -> Iterator[KernelCase]:
    """A layer's four products, over so many layers that no weight is found in a cache."""
    block_inputs, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[format_name.upper()]]
    size = sum(outputs * inputs for outputs, inputs in LAYER_SHAPES)
    layer_bytes = size // block_inputs * block_bytes
    layers = max((mb << 20) // layer_bytes, 1)
    products = [random_linear(kernels, format_name, *shape) for shape in LAYER_SHAPES * layers]
    peak = limits.weight_operations if format_name == "bf16" else limits.integer_operations

    def work(inputs: list[torch.Tensor]) -> None:
        for product, x in zip(products, inputs * layers, strict=True):
            product(x)

    for rows in (1, 16, CHUNK):
        run = partial(work, [torch.randn(rows, inputs) for _, inputs in LAYER_SHAPES])
        amounts = 2 * rows * size * layers, layer_bytes * layers
        yield KernelCase(
            f"Linear, {format_name}, {rows} row(s)", run, len(products), *amounts, peak
        )


def attention_cases(
    kernels: Kernels, config: ModelConfig, limits: Limits, context: int
) -> Iterator[KernelCase]:
    """Attention over every layer of scattered pages: 16 sequences for decode, two for prefill."""
    heads, kv_heads, dim = config.num_heads, config.num_kv_heads, config.head_dim
    group = KVCacheSpec("full", config.num_layers, kv_heads, dim, PAGE, "float16")
    pool = HostPool(group, 16 * pages_for(context, PAGE)).tensor
    pool[:] = torch.randn(pool.shape[1:]).half()
    tables, chunk = torch.randperm(len(pool)).view(16, -1).int(), min(CHUNK, context)

    def attention(pages: torch.Tensor, rows: int) -> Attention:
        starts = torch.arange(len(pages) + 1).int() * rows
        lengths = torch.full([len(pages)], context).int()
        turns = torch.rand(len(pages) * rows, dim // 2)
        inputs = pool, group, heads, starts, lengths, pages, turns.cos(), turns.sin(), rows
        return kernels.attention(AttentionInputs(*inputs))

    def work(steps: list[Attention], qkv: torch.Tensor, stores: bool) -> None:
        for each in steps:
            for layer in range(config.num_layers):
                if stores:
                    each.store(layer, qkv)
                else:
                    each.attend(layer, qkv, 0)

    for name, batch, rows, count, stores in (
        (f"Attention, decode, batch 1, context {context:,}", 1, 1, 16, False),
        (f"Attention, decode, batch 16, context {context:,}", 16, 1, 1, False),
        (f"Attention, the last {chunk} rows of {context:,}", 1, chunk, 2, False),
        ("Store, batch 16", 16, 1, 1, True),
        (f"Store, {chunk} rows", 1, chunk, 16, True),
    ):
        steps = [attention(pages, rows) for pages in tables.view(16 // batch, batch, -1)[:count]]
        run = partial(work, steps, torch.randn(batch * rows, (heads + 2 * kv_heads) * dim), stores)
        calls = count * config.num_layers
        products = 0 if stores else rows * (context - (rows - 1) / 2) * heads * dim
        kv_bytes = 4 * kv_heads * dim * (rows if stores else context)
        amounts = calls * batch * 4 * products, calls * batch * kv_bytes
        yield KernelCase(name, run, calls, *amounts, limits.float_operations)


def small_cases(kernels: Kernels, config: ModelConfig, limits: Limits) -> Iterator[KernelCase]:
    def case(name: str, calls: int, num_floats: int, *call: Any) -> KernelCase:
        def work() -> None:
            for _ in range(calls):
                call[0](*call[1:])

        return KernelCase(
            name, work, calls, 0, 4 * num_floats * calls, limits.float_operations, True
        )

    for rows in (16, CHUNK):
        x, wide = torch.randn(rows, config.hidden_size), config.intermediate_size
        name = f"RMSNorm, {rows} rows"
        yield case(name, 100, 2 * x.numel(), kernels.rms_norm, x, x[0].clone(), config.norm_eps)
        gate_up = torch.randn(rows, 2 * wide)
        yield case(f"SiLU, {rows} rows", 100, 3 * rows * wide, kernels.silu_mul, gate_up)
    logits = 4 * torch.randn(16, config.vocab_size)
    for name, temperature, top_p in (("greedy", 0, 1), ("at random", 1, 1), ("top-p", 0.7, 0.9)):
        params = [SamplingParams(1, temperature, top_p=top_p)] * 16
        name = f"Sampler, 16 rows, {name}"
        yield case(name, 5, logits.numel(), draw_for(kernels), logits, params, [0] * 16)


def distance(case: KernelCase, limits: Limits, watch: Stopwatch, rounds: int) -> list[str]:
    """Time a case, and return its row: its rate, and its share of the limit that bounds it."""
    spent_s = median(sum(watch.during(case.work).values()) for _ in range(rounds))
    bandwidth = limits.cache_bytes if case.cached else limits.memory_bytes
    computing_s, moving_s = case.operations / case.peak, case.num_bytes / bandwidth
    if computing_s > moving_s:
        bound, rate = "Arithmetic", f"{case.operations / spent_s / 1e9:.1f} GFLOP/s"
    else:
        bound = "L2" if case.cached else "Memory"
        rate = f"{case.num_bytes / spent_s / 1e9:.1f} GB/s"
    share = max(computing_s, moving_s) / spent_s
    return [case.name, f"{spent_s / case.calls * 1e6:,.1f}", rate, bound, f"{share:.0%}"]


def shares(name: str, engine: Engine, watch: Stopwatch, steps: int) -> list[str]:
    """Run `steps` engine steps, and return a row with each kernel's share of their time."""
    started_s = time.perf_counter()
    spent_s = watch.during(lambda: [step(engine) for _ in range(steps)])
    whole_s = time.perf_counter() - started_s
    parts_s = [spent_s.get(kernel, 0) for kernel in STEP_PARTS]
    parts_s.append(whole_s - sum(parts_s))
    return [name, f"{whole_s / steps * 1e3:.1f}", *(f"{s / whole_s:.1%}" for s in parts_s)]


def step_rows(source: ModelSource, watch: Stopwatch, args: argparse.Namespace) -> list[list[str]]:
    context, room = args.step_context, args.step_context + 2 * args.steps + 64
    pool_tokens = 17 * (context + room)
    settings = EngineSettings(
        speculative_algorithm="off", device="cpu", threads=1, max_total_tokens=pool_tokens
    )
    engine, requests = load_engine(source, settings), list[Request]()

    def add(count: int) -> None:
        for _ in range(count):
            tokens = random.choices(range(source.config.vocab_size), k=context)
            requests.append(Request(str(len(requests)), tokens, context, SamplingParams(room)))
            engine.scheduler.add(requests[-1])

    add(1)
    name = f"Prefill of {context:,} tokens, by chunk"
    rows = [shares(name, engine, watch, max(context // CHUNK, 1))]
    for batch in (1, 16):
        add(batch - len(requests))
        while not all(request.output_ids for request in requests):
            step(engine)
        rows.append(
            shares(f"Decode, batch {batch}, context {context:,}", engine, watch, args.steps)
        )
    return rows


def new_kernels() -> cpu.CpuKernels:
    if not isinstance(kernels := cpu_kernels("auto", 1), cpu.CpuKernels):
        raise SystemExit("the C++ kernels could not be built")
    return kernels


def main() -> None:
    parser, count = new_parser(__doc__), flag_type(COUNT)
    parser.add_argument("--context", type=count, default=2048, help="of attention by itself")
    parser.add_argument("--step-context", type=count, default=1024, help="of the whole steps")
    parser.add_argument("--steps", type=count, default=32, help="of decode, for the shares")
    parser.add_argument("--memory-mb", type=count, default=512, help="far more than the caches")
    parser.add_argument("--rounds", type=count, default=5, help="the median round is reported")
    args, watch = parser.parse_args(), Stopwatch()
    source = open_model(ModelSettings(MODEL))
    with mock.patch.object(cpu, "load_library", watch.load_library):
        kernels, config = new_kernels(), source.config
        limits = measure_limits(kernels.name, args.memory_mb << 20, args.rounds)
        print(
            f"The limits of one thread, with {kernels.name}: "
            f"{limits.float_operations / 1e9:.1f} GFLOP/s in float32, "
            f"{limits.weight_operations / 1e9:.1f} on bf16 weights and "
            f"{limits.integer_operations / 1e9:.1f} on bytes; "
            f"{limits.memory_bytes / 1e9:.1f} GB/s read from memory and "
            f"{limits.cache_bytes / 1e9:.1f} from L2."
        )
        groups = (
            *(
                # Each format gets kernels of its own, which free its weights afterwards.
                linear_cases(new_kernels(), name, limits, args.memory_mb)
                for name in ("bf16", *GGUF_FORMATS)
            ),
            attention_cases(kernels, config, limits, args.context),
            small_cases(kernels, config, limits),
        )
        rows = [distance(case, limits, watch, args.rounds) for cases in groups for case in cases]
        print_table(["Kernel", "µs a call", "Rate", "Bound by", "Of that limit"], rows)
        headings = ["Step", "ms", *STEP_PARTS, "Python and torch"]
        print_table(headings, step_rows(source, watch, args))


if __name__ == "__main__":
    main()
