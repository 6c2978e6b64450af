"""Builds an engine: settles each `auto`, loads the weights and sizes the KV pool."""

import logging

import torch

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.base import PageTable
from kvrelay.cache.events import KVCacheEventRecorder
from kvrelay.cache.layout import CacheGroup
from kvrelay.cache.radix import RadixCache
from kvrelay.common.checkpoint import fetch_weights
from kvrelay.common.errors import ConfigError
from kvrelay.common.machine import available_memory_bytes, usable_cores
from kvrelay.common.model_config import ModelSource
from kvrelay.common.pulse import Pulse
from kvrelay.common.settings import ALONE, EngineSettings, Neighbours
from kvrelay.engine.batch import Entry, Kind
from kvrelay.engine.engine import Engine, EngineInfo
from kvrelay.engine.kernels.choose import cpu_kernels, cuda_kernels
from kvrelay.engine.model import Transformer
from kvrelay.engine.pool import DevicePool, HostPool, KVPool
from kvrelay.engine.request import Request
from kvrelay.engine.runner import TorchRunner
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.weights import Checkpoint

logger = logging.getLogger(__name__)

_CHUNK_TOKENS = {"cpu": 256, "cuda": 4096}
_HOST_MEMORY_FOR_POOLS = 0.25
# Small pages would otherwise be so many that keeping track of them outweighed the model.
_MAX_DEFAULT_PAGES = 1 << 18


def load_engine(
    source: ModelSource,
    settings: EngineSettings,
    neighbours: Neighbours = ALONE,
    *,
    prefill_only: bool = False,
    shared_pool: bool = False,
    record_events: bool = False,
) -> Engine:
    """A `prefill_only` engine loads no output head. A `shared_pool` can be mapped again."""
    device = choose_device(settings.device)
    dtype = source.config.dtype if settings.dtype == "auto" else settings.dtype
    if dtype not in ("float32", "bfloat16", "float16"):
        raise ConfigError(f"the checkpoint's dtype {dtype} is not supported. Pass --dtype.")
    fetch_weights(source.name, source.folder)
    checkpoint = Checkpoint(source.folder, getattr(torch, dtype), device)
    threads = settings.threads or max(usable_cores() // neighbours.on_host, 1)
    on_cpu = device.type == "cpu"
    if on_cpu:
        kernels = cpu_kernels(settings.cpu_kernels, threads)
    else:
        kernels = cuda_kernels(getattr(torch, dtype))
    model = Transformer(source.config, checkpoint, kernels, with_head=not prefill_only)

    # On a CPU, float16 KV costs the same as bfloat16 and is eight times as precise.
    kv_dtype = "float16" if on_cpu and dtype == "bfloat16" else dtype
    group = model.cache_group(settings.page_size, kv_dtype)
    num_pages = _count_pages(group, settings, device, neighbours)
    pool: KVPool
    if on_cpu:
        pool = HostPool(group, num_pages, shared=shared_pool)
    else:
        pool = DevicePool(group, num_pages, device)
    recorder = KVCacheEventRecorder(enabled=record_events, page_size=group.page_size)
    cache = RadixCache(PageAllocator(num_pages), group.page_size, recorder)
    chunk_size = settings.chunked_prefill_size or _CHUNK_TOKENS[device.type]
    logger.info(
        "loaded %s in %s on %s, with the %s kernels and %d CPU thread(s); "
        "the KV pool holds %d tokens (%d MiB)",
        *(source.name, dtype, device.type, kernels.name, threads),
        *(num_pages * group.page_size, num_pages * group.page_bytes >> 20),
    )
    info = EngineInfo(
        model=source.config.fingerprint,
        weights_revision=checkpoint.revision(),
        vocab_size=source.config.vocab_size,
        context_length=source.context_length,
        device=device.type,
        dtype=dtype,
        kernels=kernels.name,
    )
    scheduler = Scheduler(cache, chunk_size, settings.max_running_requests)
    pulse = Pulse()
    runner = TorchRunner(model, kernels, pool, pulse)
    _warm_up(runner)
    return Engine(scheduler, runner, pool, info, pulse)


def _warm_up(runner: TorchRunner) -> None:
    """Has Triton compile its prefill and decode kernels now, and not under the first request."""
    request = Request("warm-up", [0, 0], 2, None, table=PageTable(pages=[0, 0]))
    for num_tokens in (2, 1):
        runner.forward([Entry(request, Kind.PREFILL, 0, num_tokens)])


def choose_device(wanted: str) -> torch.device:
    if wanted != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if wanted == "cuda":
        raise ConfigError(f"--device cuda was asked for, but torch {torch.__version__} sees no GPU")
    return torch.device("cpu")


def _count_pages(
    group: CacheGroup, settings: EngineSettings, device: torch.device, neighbours: Neighbours
) -> int:
    if device.type == "cpu":
        free = available_memory_bytes()
        budget = _HOST_MEMORY_FOR_POOLS * free / neighbours.on_host
    else:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        share = settings.mem_fraction_static * total / neighbours.on_gpu
        budget = min(share - torch.cuda.memory_reserved(device), 0.9 * free)
    if settings.max_total_tokens is None:
        if budget < group.page_bytes:
            raise ConfigError("the weights leave no memory for a KV pool. Use a smaller model.")
        return min(int(budget // group.page_bytes), _MAX_DEFAULT_PAGES)
    num_pages = settings.max_total_tokens // group.page_size
    if num_pages == 0:
        raise ConfigError(f"--max-total-tokens must be at least one page of {group.page_size}")
    if num_pages * group.page_bytes > free:
        raise ConfigError(
            f"--max-total-tokens {settings.max_total_tokens} needs "
            f"{num_pages * group.page_bytes >> 20} MiB, but only {free >> 20} MiB is free"
        )
    return num_pages
