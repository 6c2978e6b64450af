"""One rank's layers. Every rank runs each step, in the same order."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from kvrelay.common.pulse import Pulse
from kvrelay.engine.cores import Cores
from kvrelay.engine.kernels.base import AttentionInputs, StateInputs
from kvrelay.engine.mesh import Mesh
from kvrelay.engine.models.decoder import Layer
from kvrelay.engine.models.mixers import Caches
from kvrelay.engine.models.parts import Parts
from kvrelay.engine.paging import KVAccess, integers, state_inputs
from kvrelay.engine.pool import KVPool
from kvrelay.engine.step import Step

# Operations per second that even a slow or crowded device reaches.
_SLOWEST_FLOPS = {"cpu": 5e9, "cuda": 5e12}


@dataclass(frozen=True)
class Prepared:
    """A step's inputs on the device. But for HiSparse, only these tensors steer its kernels."""

    step: Step
    attention: dict[str, AttentionInputs]  # By kind of layer, for those that the stage has.
    rows: Tensor  # int32: those that need logits.
    states: StateInputs | None = None  # If the stage has recurrent layers.


class Stage:
    def __init__(
        self,
        model: Parts,
        layers: list[Layer],
        kv: KVAccess,
        states: KVPool | None,
        mesh: Mesh,
        device: torch.device,
        pulse: Pulse,
        cores: Cores,
    ) -> None:
        self.kv = kv
        self.device = device
        self.pulse = pulse
        self.cores = cores
        self.is_last = model.share.layers.stop == model.config.num_layers
        self.has_results = self.is_last and model.share.tp_rank == 0
        self._is_first = model.share.layers.start == 0
        self._config = model.config
        self._dtype = model.kernels.activation_dtype
        self._recurrence = model.kernels.recurrence
        self._states = states
        self._layers = layers
        self._mesh = mesh

    def run(self, step: Step, embedded: Tensor | None = None) -> Tensor:
        """Stores the KV of every row. The last stage returns the rows that need logits.

        Only the first rank is given the rows' embeddings.
        """
        self.pulse.beat(self._layer_allowance_s(step))
        x = self.compute(self.prepare(step), embedded)
        if x.is_cuda:  # A transfer that is ordered next must not overtake these kernels.
            torch.cuda.current_stream().synchronize()
        return x

    @torch.inference_mode()
    def prepare(self, step: Step) -> Prepared:
        """Touches no page, so another thread may be computing an earlier step meanwhile."""
        ends = accumulate(span.num_rows for span in step)
        rows = [
            row
            for span, end in zip(step, ends, strict=True)
            for row in range(end - (span.num_rows if span.scores else span.samples), end)
        ]
        states = state_inputs(self._states, step) if self._states else None
        return Prepared(step, self.kv.prepare(step), integers(rows, self.device), states)

    @torch.inference_mode()
    def compute(self, prepared: Prepared, embedded: Tensor | None = None) -> Tensor:
        """As `run`, but on CUDA the kernels may only be queued when it returns."""
        step, rows = prepared.step, prepared.rows
        beat = partial(self.pulse.beat, self._layer_allowance_s(step))
        beat()
        recurrence = self._recurrence(prepared.states) if prepared.states else None
        caches = Caches(self.kv.begin(step, prepared.attention), recurrence)
        x = self._take_input(sum(span.num_rows for span in step), embedded)
        for layer in self._layers:
            beat()
            self.cores.claim()
            stored = layer.store(x, caches)
            # Only logits need the rest of the model's last layer.
            if len(rows) or not self.is_last or layer is not self._layers[-1]:
                x = layer.finish(x, stored, caches)
        if not self.is_last:
            self._mesh.send(x)
        self.kv.end(step)
        return x.index_select(0, rows) if self.is_last else x

    def pack(self, hidden: Tensor) -> bytes:
        return hidden.cpu().view(torch.uint8).numpy().tobytes() if len(hidden) else b""

    def unpack(self, data: bytes) -> Tensor:
        if not data:
            return self._zeros(0)
        hidden = torch.frombuffer(bytearray(data), dtype=self._dtype)
        return hidden.view(-1, self._config.hidden_size).to(self.device)

    def allowance_s(self, flops: float) -> float:
        return flops / _SLOWEST_FLOPS[self.device.type]

    def _take_input(self, num_rows: int, embedded: Tensor | None) -> Tensor:
        self.pulse.rest()  # A rank that is late answers for that itself.
        if self._is_first:
            return self._mesh.sum(self._zeros(num_rows) if embedded is None else embedded)
        return self._mesh.receive(self._zeros(num_rows))

    def _zeros(self, num_rows: int) -> Tensor:
        shape = num_rows, self._config.hidden_size
        return torch.zeros(shape, dtype=self._dtype, device=self.device)

    def _layer_allowance_s(self, step: Step) -> float:
        """How long one layer of this step may honestly take."""
        config = self._config
        width = config.num_heads * (config.latent.key_width if config.latent else config.head_dim)
        weights = config.hidden_size * (4 * width + 3 * config.intermediate_size)
        flops = sum(span.num_rows * (2 * weights + 4 * width * span.stop) for span in step)
        if self.device.type == "cuda":
            flops *= config.num_layers  # Layers are only queued. The wait for all comes at the end.
        return self.allowance_s(flops)
