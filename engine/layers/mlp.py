"""The gated MLP, such as SwiGLU. Tensor-parallel ranks divide its intermediate size."""

from collections.abc import Callable

from torch import Tensor

from kvrelay.engine.kernels.base import Linear
from kvrelay.engine.weights.loader import Projection, WeightLoader

# `mlp(x, residual)` returns this rank's partial output, plus the residual if one is given.
Mlp = Callable[[Tensor, Tensor | None], Tensor]
# `Kernels.silu_mul` or `Kernels.gelu_mul`.
GatedActivation = Callable[[Tensor], Tensor]


def gated_mlp(gate_up: Linear, activation: GatedActivation, down: Linear) -> Mlp:
    return lambda x, residual: down(activation(gate_up(x)), residual)


def load_gated_mlp(loader: WeightLoader, width: int, activation: GatedActivation) -> Mlp:
    gate_up, down = load_mlp_matrices(loader, width)
    return gated_mlp(gate_up, activation, down)


def load_mlp_matrices(loader: WeightLoader, width: int) -> tuple[Linear, Linear]:
    """Load `gate_proj` with `up_proj`, and `down_proj`. `width` is the whole intermediate size."""
    own = loader.shard.tp_range(width)
    gate_up = loader.column_parallel(
        loader.config.hidden_size,
        Projection("gate_proj", width, own),
        Projection("up_proj", width, own),
    )
    return gate_up, loader.row_parallel("down_proj", width, own)
