"""`StoredModule`: the tensors that a checkpoint has for one quantized matrix."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import WeightScheme

_SCALE_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu
# A module may have these beside its weights. `WeightLoader` reads the bias. The others are a
# checkpoint's parameters for quantizing activations, which kvrelay ignores.
_OTHER_TENSORS = frozenset(
    {
        "bias",
        "activation_scale",
        "input_scale",
        "input_scale_ub",
        "input_zero_point",
        "output_scale",
        "output_zero_point",
    }
)


@dataclass(frozen=True)
class StoredModule:
    """Gives a format's reader the tensors of one module, checked against the configuration.

    A tensor is named without the module's name, as in "qweight". A *group* is the inputs of one
    output that share a scale.
    """

    name: str  # Such as "model.layers.0.mlp.up_proj".
    outputs: int
    inputs: int
    scheme: WeightScheme
    tensor_names: Collection[str]
    read_tensor: Callable[[str], Tensor]  # Takes a tensor's full name.

    @property
    def group_size(self) -> int:
        return min(self.scheme.group_size or self.inputs, self.inputs)

    @property
    def num_groups(self) -> int:
        """The groups in a row. The last one may be shorter than the others."""
        return -(-self.inputs // self.group_size)

    def words_for(self, num_codes: int) -> int:
        """The int32 words that `num_codes` packed codes take."""
        return -(-num_codes * self.scheme.bits // 32)

    def refuse_tensors_except(self, *known: str) -> None:
        """Refuse a tensor that the reader does not know, as it may change what the others mean."""
        if unknown := set(self.tensor_names) - _OTHER_TENSORS - set(known):
            raise self.error(min(unknown), "belongs to a quantization that is not supported")

    def read(self, name: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        """Read a tensor, which must have one of the `dtypes` and one of the `shapes`."""
        if name not in self.tensor_names:
            raise self.error(name, "is missing from the weights")
        tensor = self.read_tensor(f"{self.name}.{name}")
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise self.error(name, f"is {tensor.dtype}, but its quantization needs {expected}")
        if (found := tuple(tensor.shape)) not in shapes:
            raise self.error(name, f"has the shape {found}, but config.json implies {shapes[0]}")
        return tensor

    def read_scales(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        """Read scales, and widen them to float32."""
        scales = self.read(name, _SCALE_DTYPES, *shapes).float()
        if not scales.isfinite().all():
            raise self.error(name, "has a scale that is infinite or not a number")
        return scales

    @property
    def grid_shapes(self) -> list[tuple[int, ...]]:
        """The shapes allowed for a *grid*, which is a tensor of scales or of zero points."""
        if self.scheme.group_size:
            return [(-(-self.outputs // self.scheme.block_rows), self.num_groups)]
        return [(self.outputs, 1), (self.outputs,), (1, 1), (1,), ()]

    def for_each_output(self, grid: Tensor) -> Tensor:
        """Turn a tensor that has one of the `grid_shapes` into [outputs][groups]."""
        if not self.scheme.group_size:
            return grid.reshape(-1, 1).expand(self.outputs, 1)
        return grid[torch.arange(self.outputs) // min(self.scheme.block_rows, self.outputs)]

    def read_group_indices(self, name: str) -> Tensor | None:
        """Read which group each input is in. Return None if the groups are adjacent inputs."""
        if name not in self.tensor_names and not self.scheme.has_group_indices:
            return None
        indices = self.read(name, (torch.int32, torch.int64), (self.inputs,)).long()
        if indices.min() < 0 or indices.max() >= self.num_groups:
            raise self.error(name, f"names a group outside 0 to {self.num_groups - 1}")
        in_order = torch.arange(self.inputs) // self.group_size
        return None if torch.equal(indices, in_order) else indices

    def error(self, name: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.name}.{name} {problem}")
