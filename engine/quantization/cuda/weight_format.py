"""`WeightFormat`, the contract between a quantized format and the Triton kernel."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class WeightFormat:
    """A quantized format: each weight is stored as a small *code*.

    The weight is the code's value times a scale. A *block* is a run of adjacent inputs of one
    output that share a scale.
    """

    name: str
    bits: int  # The size of one code.
    # How many adjacent inputs share a scale: `packing.BLOCK`, or None for a whole output row.
    block: int | None
    # Maps float32 weights to uint8 codes [outputs][inputs] and scales [outputs][blocks or 1].
    quantize: Callable[[Tensor], tuple[Tensor, Tensor]]
    # Maps codes to their float32 values, before scaling.
    values: Callable[[Tensor], Tensor]
    # The Triton function that decodes two codes inside the kernel. `matmul.py` has its contract.
    decode_pair: object

    def fits(self, inputs: int) -> bool:
        """Whether `inputs` columns are a whole number of blocks."""
        return inputs % (self.block or 1) == 0

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Return the float32 weights that the codes and scales stand for."""
        return (self.values(codes).view(*scales.shape, -1) * scales.float()[..., None]).flatten(1)
