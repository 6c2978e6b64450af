"""`LoadedRank`, which is what a worker needs of a loaded model, and the steps that loaders share.

`loading.py` loads a rank for torch, and `mlx/loading.py` loads one for MLX. A *rank* is one process
of a worker. It has a *pool* of pages for each *cache group*: layers that share a page table.
"""

import logging
from abc import ABC, abstractmethod
from contextlib import closing
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.config.settings import ColocatedRanks, EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.hisparse import HiSparseConfig
from kvrelay.common.model.source import ModelSource
from kvrelay.common.watchdog import Watchdog
from kvrelay.engine.engine import EngineInfo
from kvrelay.engine.memory.cache_groups import CacheGroupLayout
from kvrelay.engine.memory.pool import KVPool
from kvrelay.engine.quantization.choose import quantized_revision
from kvrelay.engine.runner.base import DeviceRunner, ModelRunner
from kvrelay.engine.runner.torch_runner import FollowerRanks
from kvrelay.engine.speculation.base import Drafter
from kvrelay.engine.step import SwapStats
from kvrelay.engine.weights.base import Checkpoint
from kvrelay.engine.weights.open import open_checkpoint
from kvrelay.storage.model_fingerprint import model_fingerprint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedRank(ABC):
    """One rank's layers and KV pools, ready to run steps."""

    # The pools that the prefix cache and the transfers use, by cache group. A rank has a pool only
    # for the groups in which it has layers. With HiSparse, the pool here is the host's.
    pools: dict[str, KVPool]
    num_pages: dict[str, int]  # The size of every group's pool, which is the same on all ranks.
    num_device_pages: int  # The size of the first group's pool on the device.
    sparsity: HiSparseConfig | None  # None without HiSparse.
    info: EngineInfo
    colocated_ranks: ColocatedRanks  # How many ranks share this machine and this GPU.
    watchdog: Watchdog
    # On a decode worker's first rank, with --speculative-draft-model-path.
    draft_model: Drafter | None = field(default=None, kw_only=True)
    # Whether the rank's runner can verify draft tokens, as speculative decoding needs.
    verifies_drafts: ClassVar[bool] = False

    @abstractmethod
    def make_runner(self, followers: FollowerRanks | None, num_slots: int) -> DeviceRunner:
        """On a worker's first rank: the runner, with a sampler for `num_slots` requests."""

    # The next five are for a worker's first rank, if it was loaded with `prefill_only` and is to
    # switch to decode. `decode_parts.py` calls them.

    @property
    @abstractmethod
    def has_head(self) -> bool:
        """Whether the output head is loaded. A head that is tied to the embedding always is."""

    @abstractmethod
    def open_checkpoint(self, source: ModelSource) -> Checkpoint:
        """Open the weight files again, for `load_head`. For any thread."""

    @abstractmethod
    def load_head(self, checkpoint: Checkpoint) -> None: ...

    def resize_sampler(self, runner: ModelRunner, num_slots: int) -> None:  # noqa: B027
        """Let the runner from `make_runner` sample for `num_slots` requests."""

    def load_draft_model(
        self, draft: ModelSource, target: ModelSource, settings: EngineSettings
    ) -> Drafter:
        """Load a draft model into the memory that is left. Only if `verifies_drafts`."""
        raise NotImplementedError

    def swap_stats(self) -> SwapStats:
        """The bytes of KV that HiSparse has so far found on the device, and swapped in to it."""
        return SwapStats()

    def stop_computing(self) -> None:  # noqa: B027
        """Leave any shared CPU cores to other ranks. Call it before the rank sleeps."""


def resolve_dtype(source: ModelSource, settings: EngineSettings) -> str:
    dtype = source.config.dtype if settings.dtype == "auto" else settings.dtype
    if dtype not in ("float32", "bfloat16", "float16"):
        raise ConfigError(f"the checkpoint's dtype {dtype} is not supported. Pass --dtype.")
    # In float32 all quantized weights are dequantized, which only an explicit --dtype asks for.
    if dtype == "float32" and settings.dtype == "auto" and _is_quantized(source, settings):
        return "bfloat16"
    return dtype


def _is_quantized(source: ModelSource, settings: EngineSettings) -> bool:
    if settings.quantization or not source.config.quantization:
        return bool(settings.quantization)
    # A dequantized model often keeps its `quantization_config`, so only the tensors can tell.
    with closing(open_checkpoint(source, torch.float32, torch.device("cpu"))) as checkpoint:
        return checkpoint.quantization is not None


def describe_engine(
    source: ModelSource,
    settings: EngineSettings,
    checkpoint: Checkpoint,
    layout: CacheGroupLayout,
    device_type: str,
    dtype: str,
    *,
    kernels: str,
) -> EngineInfo:
    return EngineInfo(
        model=model_fingerprint(source.config),
        weights_revision=quantized_revision(checkpoint.revision, settings.quantization),
        files_revision=quantized_revision(checkpoint.files_revision, settings.quantization),
        vocab_size=source.config.vocab_size,
        context_length=source.context_length,
        device=device_type,
        dtype=dtype,
        kernels=kernels,
        groups=layout.model_groups,
        quantization=settings.quantization or checkpoint.quantization,
    )


def log_pool(label: str, group: KVCacheSpec, num_pages: int) -> None:
    is_state = group.name == "recurrent"
    content = f"{num_pages} states" if is_state else f"{num_pages * group.page_size} tokens"
    logger.info("the %s pool holds %s (%d MiB)", label, content, num_pages * group.page_bytes >> 20)
