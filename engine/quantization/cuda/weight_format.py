"""`WeightFormat`, the contract between a quantized format and the Triton kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class WeightFormat:
    """A quantized format: each weight is stored as a small *code*.

    The weight is the code's value, less any zero point, times a scale. A *block* is a run of
    adjacent inputs of one output that share a scale.
    """

    name: str
    bits: int  # The size of one code.
    # How many adjacent inputs share a scale: `packing.BLOCK`, or None for a whole output row.
    block: int | None
    # Maps float32 weights to uint8 codes [outputs][inputs] and scales [outputs][blocks or 1].
    # None in a format that only checkpoints come in.
    quantize: Callable[[Tensor], tuple[Tensor, Tensor]] | None
    # Maps codes to their float32 values, before scaling.
    values: Callable[[Tensor], Tensor]
    # The Triton function that decodes two codes inside the kernel. `matmul.py` has its contract.
    decode_pair: object
    has_zero_points: bool = False  # Whether each block has one, as well as a scale.
    # What `decode_pair` needs a block's scale to be multiplied by, for each `scale_dtype`.
    scale_factors: Mapping[torch.dtype, float] = field(default_factory=dict)

    def fits(self, inputs: int) -> bool:
        """Whether `inputs` columns are a whole number of blocks."""
        return inputs % (self.block or 1) == 0

    def dequantize(
        self, codes: Tensor, scales: Tensor, zero_points: Tensor | None = None
    ) -> Tensor:
        """Return the float32 weights that the codes, scales and zero points stand for."""
        values = self.values(codes).view(*scales.shape, -1)
        if zero_points is not None:
            values = values - zero_points[..., None]
        return (values * scales.float()[..., None]).flatten(1)

    def to_kernel_scales(self, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """Round the scales of blocks to the 16 bits that the kernel reads in a `dtype` model."""
        narrow = scale_dtype(dtype)
        return (scales.float() * self.scale_factors.get(narrow, 1)).to(narrow)

    def from_kernel_scales(self, scales: Tensor) -> Tensor:
        return scales.float() / self.scale_factors.get(scales.dtype, 1)


def scale_dtype(dtype: torch.dtype) -> torch.dtype:
    """The kernel multiplies by a block's scale in the dtype of the tensor cores' operands."""
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float16
