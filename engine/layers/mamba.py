"""The Mamba-2 mixer, which keeps a state of fixed size for each sequence in place of KV."""

from functools import partial

import torch
from torch import Tensor

from kvrelay.common.model.config import RecurrentConfig
from kvrelay.engine.kernels.base import MambaWeights
from kvrelay.engine.layers.mixer import Branch, LayerIndex, StepCaches
from kvrelay.engine.weights.loader import Projection, WeightLoader


class MambaMixer:
    """The `Mixer` of a Mamba-2 layer: the module that takes the place of attention.

    Every tensor-parallel rank computes the whole state. Only the output projection is divided.
    """

    def __init__(self, loader: WeightLoader, shape: RecurrentConfig, index: LayerIndex) -> None:
        def read_float32(name: str, *size: int) -> Tensor:
            return loader.read(name, *size, as_float32=True).clone()

        self._pool_layer = index.in_pool
        in_proj = Projection("in_proj", shape.width + shape.channels + shape.heads)
        self._in_proj = loader.column_parallel(loader.config.hidden_size, in_proj)
        taps = read_float32("conv1d.weight", shape.channels, 1, shape.taps)[:, 0].T.contiguous()
        has_bias = loader.has_bias("conv1d")
        self._weights = MambaWeights(
            shape,
            taps,
            read_float32("conv1d.bias", shape.channels) if has_bias else torch.zeros_like(taps[0]),
            step_bias=read_float32("dt_bias", shape.heads),
            rates=-read_float32("A_log", shape.heads).double().exp().float(),
            skips=read_float32("D", shape.heads),
        )
        own = loader.shard.tp_range(shape.width)
        self._own_columns = slice(own.start, own.stop)
        # Each group of heads is normalized separately, with a weight of ones. The checkpoint's
        # weight is applied afterwards.
        self._norm_weight = read_float32("norm.weight", shape.width)[self._own_columns]
        self._ones = taps.new_ones(shape.width // shape.groups)
        self._rms_norm, self._eps = loader.kernels.rms_norm, loader.config.norm_eps
        self._out_proj = loader.row_parallel("out_proj", shape.width, own)

    def store(self, x: Tensor, caches: StepCaches) -> Branch:
        assert caches.recurrence is not None
        scanned = caches.recurrence.mamba(self._pool_layer, self._weights, self._in_proj(x))
        return partial(self._project_output, scanned)

    def _project_output(self, scanned: Tensor, residual: Tensor | None) -> Tensor:
        normed = self._rms_norm(scanned.reshape(-1, len(self._ones)), self._ones, self._eps)
        own = normed.view(len(scanned), -1)[:, self._own_columns]
        return self._out_proj(own * self._norm_weight, residual)
