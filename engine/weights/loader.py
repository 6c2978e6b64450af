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
from kvrelay.engine.quantization.matrix import Matrix
from kvrelay.engine.weights.base import Checkpoint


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
        part = () if rows is None or rows == range(shape[0]) else (slice(rows.start, rows.stop),)
        full_name = f"{self.prefix}.{name}"
        return self.checkpoint.read(full_name, *shape, part=part, as_float32=as_float32)

    def matrix(self, name: str, outputs: int, inputs: int, rows: range | None = None) -> Matrix:
        """Read the weight of the projection `name`, or only its `rows`, without dequantizing."""
        quantized = self.checkpoint.read_quantized(f"{self.prefix}.{name}.weight", outputs, inputs)
        if quantized is None:
            return self.read(f"{name}.weight", outputs, inputs, rows=rows)
        return quantized if rows is None else quantized.take_rows(rows)

    def has(self, name: str) -> bool:
        return f"{self.prefix}.{name}" in self.checkpoint

    def has_bias(self, name: str) -> bool:
        return self.has(f"{name}.bias")

    def rms_norm(
        self, name: str, width: int, eps: float | None = None
    ) -> Callable[[Tensor], Tensor]:
        weight = self.norm_weight(name, width)
        return partial(self.kernels.rms_norm, weight=weight, eps=eps or self.config.norm_eps)

    def norm_weight(self, name: str, width: int) -> Tensor:
        """Read the float32 factors by which an RMSNorm multiplies its output."""
        # The 16-bit dtype of a quantized model is not that of its file, whose norms may be finer.
        is_exact = self.checkpoint.quantization is not None
        weight = self.read(f"{name}.weight", width, as_float32=is_exact).to(
            torch.float32, copy=True
        )
        return weight + 1 if self.zero_centered_norms else weight

    def column_parallel(self, num_inputs: int, *projections: Projection) -> Linear:
        """Fuse projections that share an input into one layer, with only this rank's outputs."""
        weights = [self.matrix(name, size, num_inputs, own) for name, size, own in projections]
        bias = None
        if any(self.has_bias(projection.name) for projection in projections):
            bias = torch.cat(
                [self.read(f"{name}.bias", size, rows=own) for name, size, own in projections]
            )
        return self.linear_method.linear(weights, bias)

    def row_parallel(self, name: str, num_inputs: int, own_inputs: range) -> Linear:
        """Load this rank's shard of a projection whose output has the hidden size, such as o_proj.

        The shard multiplies only the input columns `own_inputs`. The ranks' outputs must then be
        summed, so only the first rank adds the bias.
        """
        hidden_size = self.config.hidden_size
        weight = self.matrix(name, hidden_size, num_inputs)
        adds_bias = self.has_bias(name) and self.shard.tp_rank == 0
        bias = self.read(f"{name}.bias", hidden_size) if adds_bias else None
        return self.linear_method.row_parallel_linear(weight, own_inputs, bias)


def head_columns(heads: range, head_width: int) -> range:
    """The columns that `heads` take in an activation that has all heads side by side."""
    return range(heads.start * head_width, heads.stop * head_width)
