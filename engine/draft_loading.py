"""Loads the draft model of speculative decoding on a decode worker's first rank.

The draft model is not sharded. It shares the kernels of the *target*, the served model, and on a
CPU also the target's thread pool.
"""

import logging
from dataclasses import replace

import torch

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.model.sharding import shard_for_rank
from kvrelay.common.model.source import ModelSource
from kvrelay.common.model.weight_counts import active_weights
from kvrelay.common.watchdog import Watchdog
from kvrelay.engine.backends.base import DeviceBackend
from kvrelay.engine.kernels.base import Kernels
from kvrelay.engine.layers.embedding import EmbeddingAndHead
from kvrelay.engine.layers.paged_kv import ResidentKV
from kvrelay.engine.loaded_rank import log_pool, resolve_dtype
from kvrelay.engine.memory.cache_groups import CacheGroupLayout
from kvrelay.engine.model_parts import load_layers, paged_kv, weight_loader
from kvrelay.engine.parallel.communicator import Communicator
from kvrelay.engine.parallel.cores import CoreShare
from kvrelay.engine.quantization.dense import DenseMethod
from kvrelay.engine.runner.cuda_graphs import can_capture
from kvrelay.engine.runner.draft_runner import TorchDraftRunner
from kvrelay.engine.runner.stage import PipelineStage
from kvrelay.engine.runner.warm_up import dummy_span, warm_up
from kvrelay.engine.speculation.draft_model import DraftLimits, DraftModelDrafter
from kvrelay.engine.weights.open import open_checkpoint

logger = logging.getLogger(__name__)

# About how many prompt tokens a model reads in the time of one of its decode steps, by device.
_PREFILL_TOKENS_PER_STEP = {"cpu": 6, "cuda": 128}
_MIN_CHUNK_SIZE = 32


class DraftWeights:
    """A draft model whose weights are loaded, but which has no KV pool yet.

    `loading.py` calls `make_drafter` once it knows how many pages fit in the free memory.
    """

    def __init__(
        self,
        source: ModelSource,
        target: ModelSource,
        settings: EngineSettings,
        backend: DeviceBackend,
        kernels: Kernels,
    ) -> None:
        self._source, self._target = source, target
        self._settings, self._backend = settings, backend
        config, device = source.config, backend.device
        # A GPU's kernels are made for one dtype, which is the target's.
        dtype = resolve_dtype(source if device.type == "cpu" else target, settings)
        dense = DenseMethod(kernels, getattr(torch, dtype), device)
        checkpoint = open_checkpoint(source, dense.dtype, device)
        quantization = None if checkpoint.quantization else settings.quantization
        whole = shard_for_rank(config, EngineSettings(), rank=0)
        kv_dtype = backend.kv_dtype(config, replace(settings, kv_cache_dtype="auto"), dtype)
        self._layout = CacheGroupLayout(config, settings.page_size, kv_dtype)
        self._loader = weight_loader(config, whole, checkpoint, dense, quantization)
        self._embedding_and_head = EmbeddingAndHead(self._loader, with_head=True)
        self._layers = load_layers(self._loader, self._layout, Communicator())
        kernels.share_weights()
        checkpoint.close()
        logger.info("loaded the draft model %s in %s", source.name, dtype)

    @property
    def page_bytes(self) -> int:
        """The size of one page of the draft model's KV, over all of its layers."""
        return sum(group.page_bytes for group in self._layout.model_groups)

    def make_drafter(
        self, num_pages: int, watchdog: Watchdog, cores: CoreShare
    ) -> DraftModelDrafter:
        """Make a KV pool of `num_pages`, and warm up. `watchdog` and `cores` are the target's."""
        config, settings, backend = self._source.config, self._settings, self._backend
        groups, num_slots = self._layout.model_groups, settings.max_running_requests
        context_length = min(self._source.context_length, self._target.context_length)
        pools = {}
        for group in groups:
            log_pool(f"draft model's {group.name} KV", group, num_pages)
            pools[group.name] = backend.pool(group, num_pages, shared=False)
        kv_by_kind = {
            kind: paged_kv(
                self._loader, num_slots, context_length, kind, pools[self._layout.group_name(kind)]
            )
            for kind in dict.fromkeys(config.layer_kinds)
        }
        kv, device = ResidentKV(kv_by_kind), backend.device
        stage = PipelineStage(
            self._loader, self._layers, kv, None, Communicator(), device, watchdog, cores
        )
        chunk_size = self._chunk_size()
        max_rows = min(chunk_size + num_slots, context_length)
        warm_up(stage, groups, backend.warm_up_rows(max_rows), hisparse=False)
        if backend.capture and can_capture(config, settings):
            stage.capture_graphs(dummy_span(groups, 1), num_slots, context_length, backend.capture)
        vocab_size = self._target.config.vocab_size
        sampler = backend.sampler(self._loader.kernels, vocab_size, num_slots)
        return DraftModelDrafter(
            TorchDraftRunner(config, vocab_size, self._embedding_and_head, stage, sampler),
            DraftLimits(num_pages, settings.page_size, num_slots, context_length, chunk_size),
        )

    def _chunk_size(self) -> int:
        """The prompt tokens that the draft model reads in about one decode step of the target."""
        device = self._backend.device.type
        ratio = active_weights(self._target.config) / active_weights(self._source.config)
        tokens = max(int(ratio * _PREFILL_TOKENS_PER_STEP[device]), _MIN_CHUNK_SIZE)
        return min(tokens, self._settings.chunk_size(device))
