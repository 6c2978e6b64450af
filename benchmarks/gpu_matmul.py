"""Times each quantized format's matrix products against torch's in bfloat16.

    python -m benchmarks.gpu_matmul

The matrices are the four of a Llama layer, by default of the 8B model. With `--device cpu`, a small
`--hidden` and TRITON_INTERPRET=1, the same code runs without a GPU, and its times mean nothing.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.tables import print_markdown
from kvrelay.engine.quantization.cuda.formats import FORMATS, launcher_for
from kvrelay.engine.quantization.cuda.linear import QuantizedLinear
from kvrelay.engine.quantization.cuda.stored import CodedMatrix
from kvrelay.engine.quantization.cuda.weight_format import WeightFormat

ROWS = (1, 16, 64, 4096)
_BASELINE = "bfloat16"
_CYCLED_BYTES = 256 << 20  # Several times an H100's L2 cache, so that weights come from memory.
_MOST_COPIES = 64
_Product = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class MatmulTiming:
    """The time and the error of one matrix's product, in one format, for one number of rows."""

    format: str
    matrix: str
    rows: int
    seconds: float  # Of one product.
    weight_bytes: int
    operations: int
    error: float  # Relative root mean square, against float32 on the dequantized weights.


def llama_matrices(hidden: int) -> dict[str, tuple[int, int]]:
    """Each matrix's outputs and inputs, in the proportions of Llama 3 8B (`hidden` 4096)."""
    return {
        "qkv": (hidden * 3 // 2, hidden),
        "out": (hidden, hidden),
        "gate_up": (hidden * 7, hidden),
        "down": (hidden, hidden * 7 // 2),
    }


def measure_products(
    device: torch.device, hidden: int = 4096, rows: Sequence[int] = ROWS, rounds: int = 5
) -> list[MatmulTiming]:
    """Times bfloat16 and each format, for each matrix and number of rows."""
    timings = []
    for matrix, (outputs, inputs) in llama_matrices(hidden).items():
        weight = torch.randn(outputs, inputs, dtype=torch.bfloat16, device=device) / inputs**0.5
        for name in (_BASELINE, *FORMATS):
            copies, exact_weight, nbytes = _copies(name, weight)
            for num_rows in rows:
                x = torch.randn(num_rows, inputs, dtype=weight.dtype, device=device)
                expected = x.float() @ exact_weight.T
                error = float((copies[0](x) - expected).norm() / expected.norm())
                seconds, operations = (
                    time_products(copies, x, rounds),
                    2 * num_rows * weight.numel(),
                )
                timings.append(
                    MatmulTiming(name, matrix, num_rows, seconds, nbytes, operations, error)
                )
    return timings


def _copies(name: str, weight: Tensor) -> tuple[Sequence[_Product], Tensor, int]:
    """Make copies of one product in the format `name`, each with its own weights in memory.

    Returns the copies, the dequantized float32 weights, and the bytes of one copy's weights.
    """
    bits = 16 if name == _BASELINE else FORMATS[name].bits
    wanted = -(-_CYCLED_BYTES * 8 // (bits * weight.numel()))
    count = min(wanted, _MOST_COPIES) if weight.is_cuda else 1
    if name == _BASELINE:
        plain = [partial(F.linear, weight=weight.clone()) for _ in range(count)]
        return plain, weight.float(), weight.nbytes
    launcher = launcher_for(name, weight.dtype, weight.device)
    coded = coded_matrix(launcher.format, weight.float())
    operands = coded.codes, coded.scales, None, coded.zero_points
    copies = [QuantizedLinear(launcher, *operands) for _ in range(count)]
    return copies, coded.dequantize(), copies[0].nbytes


def coded_matrix(format: WeightFormat, weight: Tensor) -> CodedMatrix:
    """Quantize `weight`. A format that only checkpoints come in gets random weights instead."""
    if format.quantize:
        return CodedMatrix(format, *format.quantize(weight))
    # No code below 127 is a NaN in FP8.
    codes = torch.randint_like(weight, min(1 << format.bits, 127), dtype=torch.uint8)
    scales = torch.rand_like(weight[:, :: format.block]) / 100
    zero_points = torch.randint_like(scales, 16) if format.has_zero_points else None
    return CodedMatrix(format, codes, scales, zero_points)


def time_products(products: Sequence[_Product], x: Tensor, rounds: int) -> float:
    """Seconds for one product, in the best round. On a GPU, a round is one replay of a graph."""

    def run_all() -> None:
        for product in products:
            product(x)

    if not x.is_cuda:
        return min(_host_seconds(run_all) for _ in range(rounds)) / len(products)
    products[0](x)  # Compile the kernel first, because a CUDA graph cannot capture that.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run_all()
    graph.replay()  # Keeps the GPU busy while the timed rounds are queued.
    timed = partial(torch.cuda.Event, enable_timing=True)
    marks = [timed() for _ in range(rounds + 1)]
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    best_ms: float = min(start.elapsed_time(end) for start, end in pairwise(marks))
    return best_ms / 1e3 / len(products)


def _host_seconds(work: Callable[[], None]) -> float:
    started_s = time.perf_counter()
    work()
    return time.perf_counter() - started_s


def table_of(timings: Sequence[MatmulTiming]) -> tuple[list[str], list[list[str]]]:
    """Headings, and a line for each format and number of rows. Rates are over a whole layer."""
    layers: dict[tuple[int, str], list[MatmulTiming]] = {}
    for timing in sorted(timings, key=lambda timing: timing.rows):
        layers.setdefault((timing.rows, timing.format), []).append(timing)
    lines = []
    for (rows, name), layer in layers.items():
        seconds = sum(timing.seconds for timing in layer)
        lines.append(
            [
                str(rows),
                name,
                *(f"{timing.seconds * 1e6:.1f}" for timing in layer),
                f"{sum(timing.weight_bytes for timing in layer) / seconds / 1e9:.0f}",
                f"{sum(timing.operations for timing in layer) / seconds / 1e12:.0f}",
                f"{sum(timing.seconds for timing in layers[rows, _BASELINE]) / seconds:.2f}",
                f"{max(timing.error for timing in layer):.1e}",
            ]
        )
    matrices = [f"{name}, µs" for name in dict.fromkeys(timing.matrix for timing in timings)]
    return ["Rows", "Format", *matrices, "GB/s", "TFLOP/s", "Speed-up", "Error"], lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--hidden", type=int, default=4096, help="a multiple of 64")
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    timings = measure_products(torch.device(args.device), args.hidden, args.rows, args.rounds)
    print_markdown("Matrix products of one layer", *table_of(timings))


if __name__ == "__main__":
    main()
