"""MXFP4, the format of gpt-oss's experts: each 32 weights are e2m1 floats times a power of two."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.engine.kernels.blocks import RUN, Blocks

_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6  # Of an e2m1 float's low three bits. The fourth is a sign.
E2M1_VALUES = torch.tensor([*_MAGNITUDES, *(-x for x in _MAGNITUDES)])
_EXPONENT_BIAS, _NAN_EXPONENT = 127, 255


@dataclass(frozen=True)
class Mxfp4Matrix:
    """The `QuantizedMatrix` of MXFP4 weights, with the bytes that safetensors has for each row."""

    pairs: (
        Tensor  # uint8 [outputs][blocks][16]. A byte has two adjacent weights, the first one low.
    )
    exponents: Tensor  # uint8 [outputs][blocks]. A block's scale is 2 ** (exponent - 127).
    format_name: str = "mxfp4"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.pairs), self.pairs.shape[1] * RUN

    def take_rows(self, rows: range) -> "Mxfp4Matrix":
        """Unlike in other formats, `rows` may have a step."""
        own = slice(rows.start, rows.stop, rows.step)
        return replace(self, pairs=self.pairs[own], exponents=self.exponents[own])

    def scales(self) -> Tensor:
        """Return float32 [outputs][blocks]."""
        return (self.exponents.double() - _EXPONENT_BIAS).exp2().float()

    def dequantize(self) -> Tensor:
        return (E2M1_VALUES[self._codes().int()] * self.scales()[..., None]).flatten(1)

    def blocks(self) -> Blocks:
        first, second = self._codes().chunk(2, -1)
        scales = (self.scales() / 2).bfloat16()[..., None].contiguous().view(torch.uint8)
        return Blocks("MXFP4", RUN, torch.cat([scales, first | second << 4], -1))

    def _codes(self) -> Tensor:
        """Return uint8 [outputs][blocks][32]."""
        return torch.stack([self.pairs & 15, self.pairs >> 4], -1).flatten(2)


def stack_matrices(
    name: str, shape: tuple[int, int, int], pairs: Tensor, exponents: Tensor
) -> list[Mxfp4Matrix]:
    """Check the tensors `{name}_blocks` and `{name}_scales`, and return each expert's matrix.

    `shape` is the number of experts, their outputs and their inputs.
    """
    grid = *shape[:2], -(-shape[2] // RUN)
    for suffix, tensor, expected in (
        ("blocks", pairs, (*grid, RUN // 2)),
        ("scales", exponents, grid),
    ):
        if tensor.dtype != torch.uint8 or tuple(tensor.shape) != expected or shape[2] % RUN:
            raise ConfigError(
                f"{name}_{suffix} is {tensor.dtype} {tuple(tensor.shape)}, but config.json implies "
                f"MXFP4 for {shape[2]} inputs: torch.uint8 {expected}"
            )
    if exponents.max() == _NAN_EXPONENT:
        raise ConfigError(f"{name}_scales has a scale that is not a number")
    return [Mxfp4Matrix(*each) for each in zip(pairs, exponents, strict=True)]
