"""Compares kvrelay's paged attention with torch's SDPA on contiguous K and V.

The heads are those of an 8B Llama. kvrelay's kernel also applies RoPE to the queries and follows
page tables. SDPA does neither.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu_matmul import time_products
from benchmarks.random_llama import SHAPES, Shape
from benchmarks.tables import print_markdown
from kvrelay.cache.layout import KVCacheSpec, pages_for
from kvrelay.engine.kernels.base import AttentionInputs
from kvrelay.engine.kernels.triton.attention import TritonAttention

# Each case is (sequences, query tokens of each, KV tokens of each).
CASES = {
    "8b": [
        *[(2, 2048, 2048), (1, 8192, 8192)],
        *[(1, 1, 1024), (1, 1, 32768), (16, 1, 4096), (64, 1, 1024)],
    ],
    "tiny": [(1, 20, 20), (2, 1, 40)],
}
_PAGE = 16
_CYCLED_BYTES = 256 << 20  # Several times an H100's L2 cache, so that KV comes from memory.
_MOST_LAYERS = 32

Layers = list[Callable[[Tensor], Tensor]]


def paged_layers(
    shape: Shape, case: tuple[int, int, int], num_layers: int, device: torch.device
) -> tuple[Layers, Tensor]:
    """Our attention for each layer of a pool with scattered pages, and its input."""
    (sequences, rows, length), dim = case, shape.hidden // shape.heads
    group = KVCacheSpec("full", num_layers, shape.kv_heads, dim, _PAGE, "bfloat16")
    num_pages = sequences * pages_for(length, _PAGE)
    noise = partial(torch.randn, device=device, dtype=torch.bfloat16)
    angles = noise(sequences * rows, dim // 2).float()
    attention = TritonAttention(
        AttentionInputs(
            pool=noise(num_pages, shape.kv_heads, num_layers, 2, _PAGE * dim),
            group=group,
            num_heads=shape.heads,
            query_starts=torch.arange(sequences + 1, device=device).int() * rows,
            lengths=torch.full([sequences], length, device=device).int(),
            page_tables=torch.randperm(num_pages, device=device).view(sequences, -1).int(),
            cos=angles.cos(),
            sin=angles.sin(),
            max_query_rows=rows,
            num_single_rows=sequences if rows == 1 else 0,
        )
    )
    layers: Layers = [partial(attention.attend, layer, window=0) for layer in range(num_layers)]
    return layers, noise(sequences * rows, shape.hidden + 2 * shape.kv_width)


def sdpa_layers(
    shape: Shape, case: tuple[int, int, int], num_layers: int, device: torch.device
) -> tuple[Layers, Tensor]:
    (sequences, rows, length), dim = case, shape.hidden // shape.heads
    noise = partial(torch.randn, device=device, dtype=torch.bfloat16)
    sdpa = partial(F.scaled_dot_product_attention, is_causal=rows > 1, enable_gqa=True)
    all_kv = noise(num_layers, 2, sequences, shape.kv_heads, length, dim)
    layers: Layers = [partial(sdpa, key=keys, value=values) for keys, values in all_kv]
    return layers, noise(sequences, shape.heads, rows, dim)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shape", choices=list(CASES), default="8b")
    parser.add_argument("--rounds", type=int, default=5, help="the best round is reported")
    args = parser.parse_args()
    shape, device, table = SHAPES[args.shape], torch.device(args.device), []
    for case in CASES[args.shape]:
        sequences, rows, length = case
        kv_bytes = sequences * length * shape.kv_width * 4
        most_layers = _MOST_LAYERS if device.type == "cuda" else 1
        num_layers = min(_CYCLED_BYTES // kv_bytes + 2, most_layers)
        ours_s, sdpa_s = (
            time_products(*layers(shape, case, num_layers, device), args.rounds)
            for layers in (paged_layers, sdpa_layers)
        )
        if rows == 1:
            name, rate = "Decode", f"{kv_bytes / ours_s / 1e9:,.0f} GB/s"
        else:
            operations = 2 * sequences * rows * length * shape.hidden
            name, rate = "Prefill", f"{operations / ours_s / 1e12:.0f} TFLOP/s"
        times = [f"{seconds * 1e6:,.1f}" for seconds in (ours_s, sdpa_s)]
        table.append([f"{name}, {sequences} x {length:,}", *times, f"{sdpa_s / ours_s:.2f}", rate])
    headings = ["Sequences x tokens", "Ours, µs", "SDPA, µs", "Our speed / SDPA's", "Our rate"]
    print_markdown("Attention of one layer", headings, table)


if __name__ == "__main__":
    main()
