"""The int8 KV format, in plain torch. The C++ and Triton kernels write and read the same bytes.

Each K or V *vector*, which is one token of one head, is stored as int8 *codes* and one float32
*scale* that multiplies them. A *block* is one head's KV in one layer of one page. A block holds K's
codes as [dim][token], V's codes as [token][dim], the keys' scales, and the values' scales.

A few channels of a key are often far larger than the rest, and would alone set the scale. So a
key is stored after a Walsh-Hadamard transform, which spreads those outliers over the channels.
"""

import torch
from torch import Tensor

from kvrelay.cache.layout import KVCacheSpec

LARGEST_CODE = 127
LEAST_SCALE = 2.0**-100  # Keeps a vector of zeros from dividing by 0.


def hadamard_size(head_dim: int) -> int:
    """The largest power of two that divides `head_dim`."""
    return head_dim & -head_dim


def hadamard(heads: Tensor) -> Tensor:
    """Apply the Walsh-Hadamard transform to each run of `hadamard_size` items of each head.

    The transform is not normalized: applied twice, it multiplies a head by `hadamard_size`.
    """
    shape = heads.shape
    for bit in range(hadamard_size(shape[-1]).bit_length() - 1):
        a, b = heads.reshape(-1, 2, 1 << bit).unbind(1)
        heads = torch.stack([a + b, a - b], 1)
    return heads.reshape(shape)


def quantize(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales of finite float32 vectors, which lie along the last dimension."""
    scales = (vectors.abs().amax(-1) / LARGEST_CODE).clamp(min=LEAST_SCALE)
    return (vectors / scales[..., None]).round().to(torch.int8), scales


class Int8Pages:
    """One layer of an int8 pool, as views that are indexed [page][token][head]."""

    def __init__(self, blocks: Tensor, group: KVCacheSpec) -> None:
        """`blocks` is int8 [page][head][bytes of a block]."""
        size, dim = group.page_size, group.head_dim
        keys, values, scales = blocks.split_with_sizes(
            [size * dim, size * dim, group.block_scale_bytes], -1
        )
        self.key_codes = torch.unflatten(keys, -1, (dim, size)).permute(0, 3, 1, 2)
        self.value_codes = torch.unflatten(values, -1, (size, dim)).permute(0, 2, 1, 3)
        self.key_scales, self.value_scales = scales.view(torch.float32).transpose(1, 2).chunk(2, 1)

    def write(self, pages: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Quantize and store tokens. `slots` are the tokens' offsets within their `pages`."""
        keys = hadamard(keys)
        # A key or value that is not finite is stored as a NaN key and a zero value. Then only the
        # queries that attend to that token give NaN.
        overflows = ~(keys.isfinite() & values.isfinite()).all(-1)
        self.key_codes[pages, slots], scales = quantize(keys.masked_fill(overflows[..., None], 0))
        self.key_scales[pages, slots] = scales.masked_fill(overflows, torch.nan)
        self.value_codes[pages, slots], scales = quantize(
            values.masked_fill(overflows[..., None], 0)
        )
        self.value_scales[pages, slots] = scales.masked_fill(overflows, 0)

    def read(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float32 keys and values of `pages`, with the keys' transform undone."""
        keys = self.key_codes[pages] * self.key_scales[pages, ..., None]
        values = self.value_codes[pages] * self.value_scales[pages, ..., None]
        return hadamard(keys / hadamard_size(keys.shape[-1])), values
