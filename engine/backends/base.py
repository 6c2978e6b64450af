"""The contract between model loading and a kind of device."""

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
    """Supplies the kernels, KV pools, sampler and graphs of one kind of device."""

    @property
    def device(self) -> torch.device: ...

    @property
    def capture(self) -> GraphCapture | None:
        """The function that captures decode steps as CUDA graphs, or None if there are none."""

    def kernels(self, settings: EngineSettings, dtype: str, num_threads: int) -> Kernels:
        """The kernels for a model in `dtype`. Only a CPU uses `num_threads`."""

    def kv_dtype(self, config: ModelConfig, settings: EngineSettings, dtype: str) -> str:
        """The dtype of the KV cache, for a model in `dtype`. Raises for an unsupported setting."""

    def pool(self, group: KVCacheSpec, num_pages: int, *, shared: bool) -> KVPool:
        """A KV pool on the device. With `shared`, other processes can map a CPU's pool."""

    def host_pool(self, group: KVCacheSpec, num_pages: int, *, shared: bool) -> KVPool:
        """A pool in host memory that the device's kernels can reach.

        HiSparse keeps all KV in this pool, and only the KV that steps attend to on the device.
        """

    def sampler(self, kernels: Kernels, vocab_size: int, num_slots: int) -> Sampler:
        """A sampler for up to `num_slots` running requests. `kernels` are the model's."""

    def warm_up_rows(self, max_rows: int) -> list[int]:
        """The prefill lengths, in tokens, to run at start-up so that nothing compiles later."""
