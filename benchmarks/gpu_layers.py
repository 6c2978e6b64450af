"""Times the Triton kernels of experts, Gated DeltaNet and latent attention against plain torch.

The shapes are those of Qwen3-30B-A3B's experts, Qwen3.5's DeltaNet, and one of eight ranks of
DeepSeek-V3's attention. kvrelay's kernels are timed in a CUDA graph. The torch versions are timed
from the host, since no graph can hold a kernel that reads its routing or its lengths back.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu_matmul import coded_matrix, time_products
from benchmarks.tables import print_markdown
from kvrelay.cache.layout import KVCacheSpec, pages_for
from kvrelay.common.model.config import ExpertsConfig, RecurrentConfig
from kvrelay.engine.kernels.base import (
    DeltaNetWeights,
    ExpertRouting,
    Kernels,
    LatentPages,
    Linear,
    RecurrenceInputs,
)
from kvrelay.engine.kernels.reference.kernels import TorchKernels
from kvrelay.engine.kernels.triton.kernels import TritonKernels
from kvrelay.engine.quantization.cuda.formats import launcher_for
from kvrelay.engine.quantization.cuda.linear import QuantizedLinear

_DTYPE = torch.bfloat16
_OURS, _TORCH = TritonKernels(_DTYPE), TorchKernels(_DTYPE)
_PAGE = 16
_CYCLED_BYTES = 256 << 20  # Several times an H100's L2 cache, so that inputs come from memory.
_MOST_COPIES = 32


@dataclass(frozen=True)
class Sizes:
    """The layers and the steps to time."""

    hidden: int
    experts: ExpertsConfig
    expert_formats: tuple[str, ...]
    expert_rows: tuple[int, ...]
    delta_net: RecurrentConfig
    delta_net_steps: tuple[tuple[int, int], ...]  # Sequences, and the rows of each.
    latent: tuple[int, int, int]  # Heads, and the items of a key and of a value.
    latent_steps: tuple[tuple[int, int], ...]  # Decoding sequences, and the tokens of each.


SIZES = {
    "real": Sizes(
        *(2048, ExpertsConfig((0,), 128, 8, 768), ("bfloat16", "fp8", "mxfp4"), (1, 64, 4096)),
        *(RecurrentConfig((0,), 32, 128, 16, 128, 4), ((1, 1), (64, 1), (1, 2048))),
        *((16, 576, 512), ((1, 32768), (64, 2048))),
    ),
    "tiny": Sizes(
        *(32, ExpertsConfig((0,), 2, 1, 32), ("mxfp4",), (1,)),
        *(RecurrentConfig((0,), 1, 16, 1, 16, 4), ((1, 2),)),
        *((2, 32, 16), ((1, 20),)),
    ),
}


@dataclass(frozen=True)
class Case:
    """One step of one layer."""

    name: str
    x: Tensor
    ours: list[Callable[[Tensor], Tensor]]  # Copies of the step, each on other memory.
    in_torch: Callable[[Tensor], Tensor]
    nbytes: float  # The least that the step must move.


def _count_copies(nbytes: float, device: torch.device) -> int:
    return min(int(_CYCLED_BYTES // nbytes) + 1, _MOST_COPIES) if device.type == "cuda" else 1


def _expert_matrix(name: str, weight: Tensor, count: int) -> tuple[list[Linear], list[Linear], int]:
    """`count` copies of `weight` in the format `name`, the same for torch, and a copy's bytes."""
    if name == "bfloat16":
        weights = [weight.clone() for _ in range(count)]
        ours: list[Linear] = [_OURS.linear(each, None) for each in weights]
        return ours, [_TORCH.linear(each, None) for each in weights], weight.nbytes
    launcher = launcher_for(name, _DTYPE, weight.device)
    coded = coded_matrix(launcher.format, weight.float())
    copies = [QuantizedLinear(launcher, coded.codes, coded.scales, None) for _ in range(count)]
    return [*copies], [*copies], copies[0].nbytes


def expert_cases(sizes: Sizes, device: torch.device) -> Iterator[Case]:
    config, hidden = sizes.experts, sizes.hidden
    routing = ExpertRouting(config, range(config.count), hidden, config.width)
    noise = partial(torch.randn, device=device, dtype=_DTYPE)
    for name in sizes.expert_formats:
        gate_ups, downs = (
            _expert_matrix(name, noise(shape) / shape[1] ** 0.5, config.count)
            for shape in ((2 * config.width, hidden), (hidden, config.width))
        )
        ours = _OURS.experts(routing, gate_ups[0], downs[0])
        theirs = _TORCH.experts(routing, gate_ups[1], downs[1])
        for rows in sizes.expert_rows:
            num_read = config.count * (1 - (1 - config.per_token / config.count) ** rows)
            nbytes = num_read * (gate_ups[2] + downs[2])
            all_logits = noise(_count_copies(nbytes, device), rows, config.count).float()
            yield Case(
                f"Experts, {name}, {rows:,} rows",
                noise(rows, hidden),
                [partial(ours, logits=logits, residual=None) for logits in all_logits],
                partial(theirs, logits=all_logits[0], residual=None),
                nbytes,
            )


def _delta_net(
    kernels: Kernels, inputs: RecurrenceInputs, layer: int, weights: DeltaNetWeights, x: Tensor
) -> Callable[[Tensor], Tensor]:
    controls = x[:, : 2 * weights.shape.heads].contiguous()
    return partial(kernels.recurrence(inputs).delta_net, layer, weights, controls=controls)


def delta_net_cases(sizes: Sizes, device: torch.device) -> Iterator[Case]:
    shape, noise = replace(sizes.delta_net, kind="delta_net"), partial(torch.randn, device=device)
    vectors = noise(shape.heads), -noise(shape.heads).abs(), noise(shape.head_dim)
    weights = DeltaNetWeights(shape, noise(shape.taps, shape.channels), *vectors, 1e-6)
    items = shape.conv_state_items + shape.width * shape.state_size
    for sequences, rows in sizes.delta_net_steps:
        x = noise(sequences * rows, shape.width + shape.channels).to(_DTYPE)
        nbytes = sequences * items * 8 + x.nbytes
        pool = noise(2 * sequences, _count_copies(nbytes, device), items)
        counting = torch.arange(sequences + 1, device=device).int()
        pages = counting[:-1], counting[:-1] + sequences
        inputs = RecurrenceInputs(pool, counting * rows, *pages, (rows,) * sequences)
        ours = [_delta_net(_OURS, inputs, layer, weights, x) for layer in range(pool.shape[1])]
        in_torch = _delta_net(_TORCH, inputs, 0, weights, x)
        yield Case(f"DeltaNet, {sequences} x {rows:,} rows", x, ours, in_torch, nbytes)


def latent_cases(sizes: Sizes, device: torch.device) -> Iterator[Case]:
    heads, dim, width = sizes.latent
    for sequences, length in sizes.latent_steps:
        nbytes, num_pages = sequences * length * dim * 2, sequences * pages_for(length, _PAGE)
        group = KVCacheSpec("latent", _count_copies(nbytes, device), 1, dim, _PAGE, "bfloat16")
        pool = torch.randn(num_pages * group.page_bytes // 2, device=device, dtype=_DTYPE)
        tables = torch.randperm(num_pages, device=device).view(sequences, -1).int()
        rows = torch.arange(sequences, device=device)
        lengths = torch.full_like(rows, length)
        layers = [
            LatentPages(pool[layer * group.block_items :], group, tables, rows, lengths)
            for layer in range(group.num_layers)
        ]
        yield Case(
            f"Latent attention, {sequences} x {length:,} tokens",
            torch.randn(sequences, heads, dim, device=device) / dim**0.5,
            [partial(_OURS.sparse.attend_pages, pages=pages, width=width) for pages in layers],
            partial(_TORCH.sparse.attend_pages, pages=layers[0], width=width),
            nbytes,
        )


def _seconds_in_torch(case: Case) -> float:
    started_s = time.perf_counter()
    case.in_torch(case.x)[0, 0].cpu()  # The copy waits for the GPU.
    return time.perf_counter() - started_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shape", choices=list(SIZES), default="real")
    parser.add_argument("--rounds", type=int, default=5, help="the best round is reported")
    args, table = parser.parse_args(), []
    for cases in (expert_cases, delta_net_cases, latent_cases):
        for case in cases(SIZES[args.shape], torch.device(args.device)):
            expected = case.in_torch(case.x).float()
            # Running every copy first compiles any variant that a CUDA graph could not.
            out, *_ = [copy(case.x) for copy in case.ours]
            error = (out - expected).norm() / expected.norm()
            ours_s = time_products(case.ours, case.x, args.rounds)
            torch_s = min(_seconds_in_torch(case) for _ in range(args.rounds))
            times = [f"{seconds * 1e6:,.1f}" for seconds in (ours_s, torch_s)]
            rates = f"{torch_s / ours_s:.2f}", f"{case.nbytes / ours_s / 1e9:,.0f}"
            table.append([case.name, *times, *rates, f"{error:.1e}"])
    headings = ["Step", "Ours, µs", "Torch, µs", "Our speed / torch's", "Our GB/s", "Difference"]
    print_markdown("Experts, DeltaNet and latent attention of one layer", headings, table)


if __name__ == "__main__":
    main()
