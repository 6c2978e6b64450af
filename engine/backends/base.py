"""What loading a model needs to know about a kind of device."""

from typing import Protocol

import torch

from kvrelay.cache.layout import CacheGroup
from kvrelay.common.model_config import ModelConfig
from kvrelay.common.settings import EngineSettings
from kvrelay.engine.graphs import Capture
from kvrelay.engine.kernels.base import Kernels
from kvrelay.engine.pool import KVPool
from kvrelay.engine.sampling.base import Sampler


class DeviceBackend(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def capture(self) -> Capture | None:
        """How decode steps become graphs, or None if the device has no graphs."""

    def kernels(self, settings: EngineSettings, dtype: str, num_threads: int) -> Kernels: ...

    def kv_dtype(self, config: ModelConfig, settings: EngineSettings, dtype: str) -> str:
        """How keys and values are stored, for a model in `dtype`. Raises if none can serve."""

    def pool(self, group: CacheGroup, num_pages: int, *, shared: bool) -> KVPool:
        """A pool on the device. Other processes may map a `shared` one, if it is host memory."""

    def host_pool(self, group: CacheGroup, num_pages: int, *, shared: bool) -> KVPool:
        """A pool in host memory that the device's kernels can reach, for HiSparse."""

    def sampler(self, vocab_size: int, max_batch: int) -> Sampler: ...

    def warm_up_rows(self, max_rows: int) -> list[int]:
        """The sizes of prefill to run at start-up, so that nothing is compiled while serving."""
