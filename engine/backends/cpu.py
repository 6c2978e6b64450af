"""The `DeviceBackend` for a CPU."""

import torch

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig
from kvrelay.engine.backends.kv_dtype import check_quantized_kv
from kvrelay.engine.kernels.base import Kernels
from kvrelay.engine.kernels.choose import cpu_kernels
from kvrelay.engine.memory.pool import HostPool
from kvrelay.engine.sampling.cpu import CpuSampler
from kvrelay.engine.sampling.cpu_kernel import draw_for


class CpuBackend:
    """Runs the model with the C++ kernels, or with torch's where those cannot be built."""

    device = torch.device("cpu")
    capture = None

    def kernels(self, settings: EngineSettings, dtype: str, num_threads: int) -> Kernels:
        return cpu_kernels(settings.cpu_kernels, num_threads)

    def kv_dtype(self, config: ModelConfig, settings: EngineSettings, dtype: str) -> str:
        if settings.kv_cache_dtype == "int8":
            check_quantized_kv(config, settings)
            return "int8"
        if settings.kv_cache_dtype != "auto":
            raise ConfigError(
                f"--kv-cache-dtype {settings.kv_cache_dtype} needs --device cuda. "
                "On a CPU, use --kv-cache-dtype int8."
            )
        # float16 KV costs the same as bfloat16 and is eight times as precise. Keys and values are
        # made from normalized inputs, so they fit float16 even in a model such as Gemma, whose
        # residual stream would overflow it.
        return "float16" if dtype == "bfloat16" else dtype

    def pool(self, group: KVCacheSpec, num_pages: int, *, shared: bool) -> HostPool:
        return HostPool(group, num_pages, shared=shared)

    def host_pool(self, group: KVCacheSpec, num_pages: int, *, shared: bool) -> HostPool:
        return HostPool(group, num_pages, shared=shared)

    def sampler(self, kernels: Kernels, vocab_size: int, num_slots: int) -> CpuSampler:
        return CpuSampler(draw_for(kernels))

    def warm_up_rows(self, max_rows: int) -> list[int]:
        return [2]
