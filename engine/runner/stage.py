"""Runs a step through the layers that one rank holds.

A *step* is one run of the model on one batch. It has a *span* for each request, and a *row* for
each token that it computes. The *watchdog* reports a hang if heartbeats stop coming.
"""

import weakref
from functools import partial

import torch
from torch import Tensor

from kvrelay.common.model.weight_counts import layer_weights
from kvrelay.common.watchdog import Watchdog
from kvrelay.engine.device.copies import wait_for_queued_work
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from kvrelay.engine.layers.decoder import DecoderLayer
from kvrelay.engine.layers.mixer import StepCaches
from kvrelay.engine.layers.paged_kv import KVAccess, PagedStates
from kvrelay.engine.parallel.communicator import Communicator
from kvrelay.engine.parallel.cores import CoreShare
from kvrelay.engine.runner.cpu_replay import LayerReplay
from kvrelay.engine.runner.cuda_graphs import DecodeGraphs, GraphCapture
from kvrelay.engine.step import RequestSpan, Step
from kvrelay.engine.step_inputs import StepInputs
from kvrelay.engine.weights.loader import WeightLoader

# Operations per second that even a slow or heavily shared device reaches. The watchdog treats a
# step that is slower than this as a hang.
_SLOWEST_FLOPS = {"cpu": 5e9, "cuda": 5e12}


class PipelineStage:
    """One rank's part of the model: a range of layers, or its tensor-parallel shard of them.

    Every rank runs every step, in the same order. The `TorchRunner` calls rank 0's stage, and sends
    each step to the other ranks. The *worst case* of a piece of work is the seconds that it would
    take at `_SLOWEST_FLOPS`. The watchdog waits that long before it reports a hang.
    """

    def __init__(
        self,
        loader: WeightLoader,
        layers: list[DecoderLayer],
        kv: KVAccess,
        states: PagedStates | None,
        communicator: Communicator,
        device: torch.device,
        watchdog: Watchdog,
        cores: CoreShare,
    ) -> None:
        """`states` holds the recurrent layers' states, if this rank has such layers."""
        self.kv = kv
        self.device = device
        self.watchdog = watchdog
        self.cores = cores
        self.is_last = loader.shard.layers.stop == loader.config.num_layers
        # True only on TP rank 0 of the last stage. Logits are computed from its hidden states.
        self.has_final_hidden_states = self.is_last and loader.shard.tp_rank == 0
        self._is_first = loader.shard.layers.start == 0
        self._config = config = loader.config
        # A row between stages has its hidden state, and then any per-layer inputs.
        self._row_width = config.hidden_size + config.num_layers * config.per_layer_input_size
        self._layer_weights = max(layer.active for layer in layer_weights(config))
        self._dtype = loader.kernels.activation_dtype
        self._recurrence = loader.kernels.recurrence
        self._states = states
        self._layers = layers
        self._communicator = communicator
        self._graphs: DecodeGraphs | None = None
        kernels = loader.kernels
        self._replay = None
        if isinstance(kernels, CpuKernels) and loader.shard.tp_size == 1:
            self._replay = LayerReplay(kernels)
        # The worst case for one layer of each of the last two steps. A GPU may have both queued.
        self._recent_layer_worst_cases_s = (0.0, 0.0)

    @torch.inference_mode()
    def capture_graphs(
        self, span: RequestSpan, max_batch: int, context_length: int, capture: GraphCapture
    ) -> None:
        """Captures the graphs that decode steps then replay. `span` is a dummy of one token."""
        self._update_page_tables([span])
        forward = partial(self._forward, [span])
        self._graphs = DecodeGraphs(forward, span, self._zeros, max_batch, context_length, capture)
        # The graphs must be freed before the communicator, or NCCL's shutdown waits for ever.
        weakref.finalize(self, self._graphs.release)

    def run(self, step: Step, embedded: Tensor | None = None) -> Tensor:
        """Like `launch`, but waits until the KV is written, so that a transfer may read it next."""
        x = self.launch(step, embedded)
        wait_for_queued_work(self.device)
        return x

    @torch.inference_mode()
    def launch(self, step: Step, embedded: Tensor | None = None) -> Tensor:
        """Runs the layers, which store every row's KV, and returns hidden states.

        The last stage returns only the rows that need logits. Only the first rank is given the
        rows' embeddings, which the layers may overwrite. On a GPU, the kernels may only be queued
        when this returns.
        """
        num_rows = sum([span.stop - span.start for span in step])
        self._recent_layer_worst_cases_s = (
            self._recent_layer_worst_cases_s[1],
            self._layer_worst_case_s(step),
        )
        self._heartbeat()
        self._update_page_tables(step)
        x = self._take_input(num_rows, embedded)
        self._heartbeat()
        if self._graphs and self._graphs.can_run(step, num_rows):
            x = self._graphs.replay(step, x)
        else:
            x = self._forward(step, StepInputs.of(step, self.device), x)
        if not self.is_last:
            self._communicator.send(x)
        self.kv.end(step)
        return x

    def queued_work_worst_case_s(self) -> float:
        """The worst case for the work that may still be queued on the device."""
        is_queued = self.device.type == "cuda"
        return sum(self._recent_layer_worst_cases_s) * self._config.num_layers if is_queued else 0

    def _update_page_tables(self, step: Step) -> None:
        self.kv.update(step)
        if self._states:
            self._states.update(step)

    def _heartbeat(self) -> None:
        self.watchdog.heartbeat(
            next_within_s=self._recent_layer_worst_cases_s[1] + self.queued_work_worst_case_s()
        )

    def _forward(self, step: Step, inputs: StepInputs, x: Tensor) -> Tensor:
        states = self._states.gather(inputs) if self._states else None
        per_layer_inputs = None
        if self._config.per_layer_input_size:
            x, per_layer_inputs = x.tensor_split([self._config.hidden_size], 1)
            x = x.contiguous()
        recurrence = self._recurrence(states) if states else None
        caches = StepCaches(self.kv.begin(step, inputs), recurrence, per_layer_inputs)
        # All that follows the model's last KV store is needed only for logits.
        needs_output = not self.is_last or inputs.logit_rows.shape[0] > 0
        worst_case_s = self._recent_layer_worst_cases_s[1] * len(self._layers)
        if needs_output and self._replay and self._replay.can_run(x, caches, worst_case_s):
            self.watchdog.heartbeat(next_within_s=worst_case_s)
            self.cores.start_computing()
            x = self._replay.run(self._run_layers, x, caches)
        else:
            x = self._run_layers(x, caches, needs_output=needs_output)
        if self.is_last:
            return x.index_select(0, inputs.logit_rows)
        return x if per_layer_inputs is None else torch.cat([x, per_layer_inputs], 1)

    def _run_layers(self, x: Tensor, caches: StepCaches, *, needs_output: bool = True) -> Tensor:
        num_skipped = 0 if needs_output else self._config.num_kv_shared_layers
        layers = self._layers[: len(self._layers) - num_skipped]
        for layer in layers:
            self._heartbeat()
            # On a CPU, this call fits the thread count to the cores that other ranks leave free.
            self.cores.start_computing()
            # `store` runs the layer until its KV is written, and `finish` runs the rest.
            rest_of_mixer = layer.store(x, caches)
            if needs_output or layer is not layers[-1]:
                x = layer.finish(x, rest_of_mixer, caches)
        return x

    def pack(self, hidden: Tensor) -> bytes:
        """Serializes the last stage's hidden states, which the first rank will `unpack`."""
        return hidden.cpu().view(torch.uint8).numpy().tobytes() if len(hidden) else b""

    def unpack(self, data: bytes) -> Tensor:
        if not data:
            return self._zeros(0)[:, : self._config.hidden_size]
        hidden = torch.frombuffer(bytearray(data), dtype=self._dtype)
        return hidden.view(-1, self._config.hidden_size).to(self.device)

    def worst_case_s(self, flops: float) -> float:
        """The worst case for `flops` floating-point operations."""
        return flops / _SLOWEST_FLOPS[self.device.type]

    def _take_input(self, num_rows: int, embedded: Tensor | None) -> Tensor:
        """The stage's input: the first rank's embeddings, or the output of the stage before."""
        self.watchdog.pause()  # A wait for another rank is not a hang of this one.
        if self._is_first:  # The other ranks add zeros, so the sum broadcasts the embeddings.
            return self._communicator.all_reduce(
                self._zeros(num_rows) if embedded is None else embedded
            )
        return self._communicator.receive(self._zeros(num_rows))

    def _zeros(self, num_rows: int) -> Tensor:
        return torch.zeros(num_rows, self._row_width, dtype=self._dtype, device=self.device)

    def _layer_worst_case_s(self, step: Step) -> float:
        """The worst case for one layer of the step, from an estimate of its operations."""
        config = self._config
        width = config.num_heads * (config.latent.key_width if config.latent else config.head_dim)
        # A weight costs a multiply and an add. So does each item of a key and of its value.
        per_row, per_key = 2 * self._layer_weights, 4 * width
        flops = sum([(span.stop - span.start) * (per_row + per_key * span.stop) for span in step])
        return self.worst_case_s(flops)
