"""`WeightLoader`, through which a layer reads one rank's shard of its weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.sharding import ShardSpec
from kvrelay.engine.kernels.base import Kernels, Linear
from kvrelay.engine.quantization.base import LinearMethod
from kvrelay.engine.weights.checkpoint import Checkpoint


class Projection(NamedTuple):
    """One matrix of a checkpoint, as an argument of `WeightLoader.column_parallel`."""

    name: str
    num_outputs: int  # The outputs of the whole matrix, over all ranks.
    own_outputs: range | None = None  # The outputs that this rank computes, or None for all.


@dataclass(frozen=True)
class WeightLoader:
    """Turns the tensors under one prefix of a checkpoint into norms and linear layers.

    Tensor names are relative to `prefix`. Sizes are those of the whole model, and each tensor's
    shape is checked against them.
    """

    config: ModelConfig
    shard: ShardSpec
    checkpoint: Checkpoint
    kernels: Kernels
    linear_method: LinearMethod  # Stores the layers' projections, quantized or not.
    zero_centered_norms: bool = False  # Whether the checkpoint has each norm's weight minus 1.
    prefix: str = "model"

    def at(self, name: str) -> "WeightLoader":
        """Return a loader for the submodule `name`, such as "self_attn"."""
        return replace(self, prefix=f"{self.prefix}.{name}")

    def read(
        self, name: str, *shape: int, rows: range | None = None, as_float32: bool = False
    ) -> Tensor:
        """Read a tensor, or only the given `rows` of its first dimension."""
        part = () if rows in (None, range(shape[0])) else (_slice(rows),)
        full_name = f"{self.prefix}.{name}"
        return self.checkpoint.read(full_name, *shape, part=part, as_float32=as_float32)

    def has_bias(self, name: str) -> bool:
        return f"{self.prefix}.{name}.bias" in self.checkpoint

    def rms_norm(
        self, name: str, width: int, eps: float | None = None
    ) -> Callable[[Tensor], Tensor]:
        weight = self.norm_weight(name, width)
        return partial(self.kernels.rms_norm, weight=weight, eps=eps or self.config.norm_eps)

    def norm_weight(self, name: str, width: int) -> Tensor:
        """Read the float32 factors by which an RMSNorm multiplies its output."""
        weight = self.read(f"{name}.weight", width).to(torch.float32, copy=True)
        return weight + 1 if self.zero_centered_norms else weight

    def column_parallel(self, num_inputs: int, *projections: Projection) -> Linear:
        """Fuse projections of one input into one layer, which has only this rank's outputs."""
        weights = [
            self.read(f"{name}.weight", num_outputs, num_inputs, rows=own)
            for name, num_outputs, own in projections
        ]
        bias = None
        if any(self.has_bias(projection.name) for projection in projections):
            bias = torch.cat(
                [self.read(f"{name}.bias", size, rows=own) for name, size, own in projections]
            )
        return self.linear_method.linear(torch.cat(weights), bias)

    def row_parallel(self, name: str, num_inputs: int, own_inputs: range) -> Linear:
        """Load this rank's shard of a projection whose output has the hidden size, such as o_proj.

        The shard multiplies only the input columns `own_inputs`. The ranks' outputs must then be
        summed, so only the first rank adds the bias.
        """
        hidden_size, weight_name = self.config.hidden_size, f"{self.prefix}.{name}.weight"

        def read_columns(columns: range) -> Tensor:
            part = slice(None), _slice(columns)
            return self.checkpoint.read(weight_name, hidden_size, num_inputs, part=part)

        adds_bias = self.has_bias(name) and self.shard.tp_rank == 0
        bias = self.read(f"{name}.bias", hidden_size) if adds_bias else None
        return self.linear_method.row_parallel_linear(read_columns, num_inputs, own_inputs, bias)


def head_columns(heads: range, head_width: int) -> range:
    """The columns that `heads` take in an activation that has all heads side by side."""
    return range(heads.start * head_width, heads.stop * head_width)


def _slice(part: range | None) -> slice:
    return slice(None) if part is None else slice(part.start, part.stop)
