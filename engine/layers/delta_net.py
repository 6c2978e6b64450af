"""The Gated DeltaNet mixer, which keeps a state of fixed size for each sequence in place of KV."""

from functools import partial

from torch import Tensor

from kvrelay.common.model.config import RecurrentConfig
from kvrelay.engine.kernels.base import DeltaNetWeights
from kvrelay.engine.layers.mixer import Branch, LayerIndex, StepCaches
from kvrelay.engine.weights.loader import Projection, WeightLoader


class DeltaNetMixer:
    """The `Mixer` of a Gated DeltaNet layer. `Recurrence.delta_net` has the rule.

    Every tensor-parallel rank computes the whole state. Only the output projection is divided.
    """

    def __init__(self, loader: WeightLoader, shape: RecurrentConfig, index: LayerIndex) -> None:
        def read_float32(name: str, *size: int) -> Tensor:
            return loader.read(name, *size, as_float32=True).clone()

        hidden, self._pool_layer = loader.config.hidden_size, index.in_pool
        self._in_proj = loader.column_parallel(
            hidden, Projection("in_proj_z", shape.width), Projection("in_proj_qkv", shape.channels)
        )
        # Quantized checkpoints often leave these two small matrices in 16 bits. Fusing them with
        # the large ones would then dequantize those.
        self._control_proj = loader.column_parallel(
            hidden, Projection("in_proj_b", shape.heads), Projection("in_proj_a", shape.heads)
        )
        self._weights = DeltaNetWeights(
            shape,
            taps=read_float32("conv1d.weight", shape.channels, 1, shape.taps)[:, 0].T.contiguous(),
            step_bias=read_float32("dt_bias", shape.heads),
            rates=-read_float32("A_log", shape.heads).double().exp().float(),
            norm_weight=read_float32("norm.weight", shape.head_dim),
            norm_eps=loader.config.norm_eps,
        )
        own = loader.shard.tp_range(shape.width)
        self._own_columns = None if len(own) == shape.width else slice(own.start, own.stop)
        self._out_proj = loader.row_parallel("out_proj", shape.width, own)

    def store(self, x: Tensor, caches: StepCaches) -> Branch:
        assert caches.recurrence is not None
        projected, controls = self._in_proj(x), self._control_proj(x)
        scanned = caches.recurrence.delta_net(self._pool_layer, self._weights, projected, controls)
        if self._own_columns:
            scanned = scanned[:, self._own_columns].contiguous()
        return partial(self._out_proj, scanned)
