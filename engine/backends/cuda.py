"""The `DeviceBackend` for an NVIDIA GPU. Importing it needs Triton."""

from dataclasses import dataclass

import torch

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig
from kvrelay.engine.backends.kv_dtype import check_quantized_kv
from kvrelay.engine.kernels.base import Kernels
from kvrelay.engine.kernels.triton.kernels import TritonKernels
from kvrelay.engine.memory.pool import DevicePool, KVPool, PinnedPool
from kvrelay.engine.runner.cuda_graphs import GraphCapture, capture_on_cuda
from kvrelay.engine.sampling.cuda import CudaSampler

_MIN_FP8_CAPABILITY = (8, 9)  # The compute capability of Ada, the first GPUs with FP8.


@dataclass(frozen=True)
class CudaBackend:
    """Runs the model with cuBLAS and Triton.

    Tests pass a CPU as `device`, to run the kernels in Triton's interpreter.
    """

    device: torch.device
    capture: GraphCapture | None = capture_on_cuda

    def kernels(self, settings: EngineSettings, dtype: str, num_threads: int) -> TritonKernels:
        return TritonKernels(getattr(torch, dtype))

    def kv_dtype(self, config: ModelConfig, settings: EngineSettings, dtype: str) -> str:
        if settings.kv_cache_dtype == "auto":
            return dtype
        check_quantized_kv(config, settings)
        if settings.kv_cache_dtype == "int8":
            return "int8"
        if torch.version.hip:
            raise ConfigError(
                "--kv-cache-dtype fp8_e4m3 does not work on ROCm, because the FP8 of AMD's gfx942 "
                "is another format (e4m3fnuz). Use --kv-cache-dtype int8."
            )
        is_gpu = self.device.type == "cuda"
        if is_gpu and torch.cuda.get_device_capability(self.device) < _MIN_FP8_CAPABILITY:
            raise ConfigError(
                "--kv-cache-dtype fp8_e4m3 needs a GPU of compute capability 8.9 or later. "
                "On this GPU, use --kv-cache-dtype int8."
            )
        return "float8_e4m3fn"

    def pool(self, group: KVCacheSpec, num_pages: int, *, shared: bool) -> KVPool:
        return DevicePool(group, num_pages, self.device)

    def host_pool(self, group: KVCacheSpec, num_pages: int, *, shared: bool) -> KVPool:
        return PinnedPool(group, num_pages, self.device, shared=shared)

    def sampler(self, kernels: Kernels, vocab_size: int, num_slots: int) -> CudaSampler:
        return CudaSampler(vocab_size, num_slots, self.device)

    def warm_up_rows(self, max_rows: int) -> list[int]:
        """The powers of two up to `max_rows`, as matrix products pick their kernels by size."""
        return [min(1 << bits, max_rows) for bits in range(1, (max_rows - 1).bit_length() + 1)]
