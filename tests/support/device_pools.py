"""Small pools with smaller staging buffers, on a GPU or on CPU tensors."""

import contextlib
import gc
import random
from unittest import mock

import pytest
import torch

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.engine.memory import staging
from kvrelay.engine.memory.pool import DevicePool, HostPool, PinnedPool

GROUP = KVCacheSpec("full", 3, 2, 64, 16, "bfloat16")
WHOLE = [(0, GROUP.page_bytes)]
NUM_PAGES, STAGED_PAGES = 48, 3
SOURCES, DESTINATIONS = (random.Random(seed).sample(range(NUM_PAGES), 20) for seed in (0, 1))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_pool(kind, device, group=GROUP):
    if kind == "host":
        return HostPool(group, NUM_PAGES, shared=True)
    if kind == "pinned":
        return PinnedPool(group, NUM_PAGES, torch.device(device), shared=True)
    with mock.patch.object(staging, "STAGING_BYTES", STAGED_PAGES * GROUP.page_bytes):
        return DevicePool(group, NUM_PAGES, torch.device(device))


def fill(pool):
    """With random bytes, which it returns as [page][byte]."""
    generator = torch.Generator().manual_seed(0)
    content = torch.randint(256, pool.raw.shape, dtype=torch.uint8, generator=generator)
    pool.raw.copy_(content)
    return content


def holding(content, pages):
    """A pool's bytes, if it has only `content`, in `pages`."""
    expected = torch.zeros(NUM_PAGES, content.shape[1], dtype=torch.uint8)
    expected[pages] = content
    return expected


@contextlib.contextmanager
def busy_default_stream(device):
    """Fails if the block waits for a step that was queued before it."""
    if device == "cpu":
        yield
        return
    gc.collect()  # Unpinning an earlier test's memory would wait for the GPU.
    torch.cuda.synchronize()
    torch.cuda._sleep(6_000_000_000)  # About three seconds.
    yield
    still_busy = not torch.cuda.default_stream().query()
    torch.cuda.synchronize()
    assert still_busy, "the work waited for the default stream"
