"""The half of a layer that looks at earlier tokens: attention, or Mamba-2."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kvrelay.common.model.config import MambaConfig
from kvrelay.engine.kernels.base import Attention, MambaWeights, Recurrence
from kvrelay.engine.layers.attention import GroupedQueryProjections
from kvrelay.engine.layers.latent_attention import LatentProjections
from kvrelay.engine.weights.loader import WeightLoader


class StepCaches(NamedTuple):
    """One step's way to the pools."""

    attention: dict[str, Attention]  # By kind of layer.
    recurrence: Recurrence | None


class Mixer(Protocol):
    def store(self, x: Tensor, caches: StepCaches) -> Tensor:
        """Leaves in the pool what later tokens need, and returns what `finish` does."""

    def finish(self, stored: Tensor, caches: StepCaches, residual: Tensor | None) -> Tensor:
        """This rank's term of the output."""


class AttentionMixer:
    def __init__(self, parts: WeightLoader, number: int, index: int) -> None:
        config = parts.config
        self._kind, self._window, self._index = config.kinds[number], config.windows[number], index
        self._projections = (
            LatentProjections(parts, config.latent)
            if config.latent
            else GroupedQueryProjections(parts)
        )

    def store(self, x: Tensor, caches: StepCaches) -> Tensor:
        qkv = self._projections.before(x)
        caches.attention[self._kind].store(self._index, qkv)
        return qkv

    def finish(self, stored: Tensor, caches: StepCaches, residual: Tensor | None) -> Tensor:
        attended = caches.attention[self._kind].attend(self._index, stored, self._window)
        return self._projections.after(attended, residual)


class MambaMixer:
    """Under TP each rank has the whole state. Only the output projection is divided."""

    def __init__(self, parts: WeightLoader, shape: MambaConfig, index: int) -> None:
        def exact(name: str, *size: int) -> Tensor:
            return parts.read(name, *size, exact=True).clone()

        self._index = index
        outputs = shape.width + shape.channels + shape.heads
        self._in = parts.fan_out(parts.config.hidden_size, {"in_proj": (outputs, None)})
        taps = exact("conv1d.weight", shape.channels, 1, shape.taps)[:, 0].T.contiguous()
        has_bias = parts.has_bias("conv1d")
        self._weights = MambaWeights(
            shape,
            taps,
            exact("conv1d.bias", shape.channels) if has_bias else torch.zeros_like(taps[0]),
            step_bias=exact("dt_bias", shape.heads),
            rates=-exact("A_log", shape.heads).double().exp().float(),
            skips=exact("D", shape.heads),
        )
        own = parts.shard.of(shape.width)
        self._own = slice(own.start, own.stop)
        self._gains = exact("norm.weight", shape.width)[self._own]
        self._ones = taps.new_ones(shape.width // shape.groups)  # Each group is normed alone.
        self._norm, self._eps = parts.kernels.rms_norm, parts.config.norm_eps
        self._out = parts.fan_in("out_proj", shape.width, own)

    def store(self, x: Tensor, caches: StepCaches) -> Tensor:
        assert caches.recurrence is not None
        return caches.recurrence(self._index, self._weights, self._in(x))

    def finish(self, stored: Tensor, caches: StepCaches, residual: Tensor | None) -> Tensor:
        normed = self._norm(stored.reshape(-1, len(self._ones)), self._ones, self._eps)
        return self._out(normed.view(len(stored), -1)[:, self._own] * self._gains, residual)
