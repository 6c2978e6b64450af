"""What loading a model needs to know about a kind of device."""

from typing import Protocol

import torch

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.model.config import ModelConfig
from kvrelay.engine.kernels.base import Kernels
from kvrelay.engine.memory.pool import KVPool
from kvrelay.engine.runner.cuda_graphs import GraphCapture
from kvrelay.engine.sampling.base import Sampler


class DeviceBackend(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def capture(self) -> GraphCapture | None:
        """How decode steps become graphs, or None if the device has no graphs."""

    def kernels(self, settings: EngineSettings, dtype: str, num_threads: int) -> Kernels: ...

    def kv_dtype(self, config: ModelConfig, settings: EngineSettings, dtype: str) -> str:
        """How keys and values are stored, for a model in `dtype`. Raises if none can serve."""

    def pool(self, group: KVCacheSpec, num_pages: int, *, shared: bool) -> KVPool:
        """A pool on the device. Other processes may map a `shared` one, if it is host memory."""

    def host_pool(self, group: KVCacheSpec, num_pages: int, *, shared: bool) -> KVPool:
        """A pool in host memory that the device's kernels can reach, for HiSparse."""

    def sampler(self, vocab_size: int, max_batch: int) -> Sampler: ...

    def warm_up_rows(self, max_rows: int) -> list[int]:
        """The sizes of prefill to run at start-up, so that nothing is compiled while serving."""
