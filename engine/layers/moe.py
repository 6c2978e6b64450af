"""A mixture of experts (MoE): a router chooses a few of many small MLPs for each token."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvrelay.engine.kernels.base import ExpertRouting, Experts, Linear
from kvrelay.engine.layers.expert_weights import ExpertLayout, ExpertReader
from kvrelay.engine.layers.mlp import Mlp
from kvrelay.engine.weights.loader import WeightLoader


@dataclass(frozen=True)
class MixtureOfExperts:
    """An `Mlp` that sends each token through a few routed experts, and through any shared MLP."""

    router: Callable[[Tensor], Tensor]
    experts: Experts
    shared: Mlp | None = None

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        logits = self.router(x)
        return self.experts(x, logits, self.shared(x, residual) if self.shared else residual)


def load_router(loader: WeightLoader, name: str, outputs: int | None = None) -> Linear:
    """Load a router, with by default one output for each expert.

    The router stays in float32, since rounding its logits would change which experts are chosen.
    """
    assert loader.config.experts is not None
    outputs = outputs or loader.config.experts.count
    weight = loader.read(f"{name}.weight", outputs, loader.config.hidden_size, as_float32=True)
    bias = loader.read(f"{name}.bias", outputs, as_float32=True) if loader.has_bias(name) else None
    return loader.kernels.linear(weight, bias)


def load_experts(
    loader: WeightLoader,
    layout: ExpertLayout | None = None,
    *,
    choice_bias: str | None = None,
    expert_scales: str | None = None,
) -> Experts:
    """Load this rank's routed experts. Each keyword names the tensor for `ExpertRouting`."""
    config = loader.config.experts
    assert config is not None
    reader = ExpertReader(loader, layout or ExpertLayout(), config.count, config.width)
    vectors = [
        loader.read(name, config.count, as_float32=True) if name else None
        for name in (choice_bias, expert_scales)
    ]
    sizes = loader.config.hidden_size, len(reader.own_width)
    routing = ExpertRouting(config, reader.own_experts, *sizes, *vectors)
    return loader.linear_method.experts(routing, reader.gate_ups(), reader.downs())
