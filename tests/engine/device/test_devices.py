from pathlib import Path
from unittest import mock

import pytest
import torch

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.config.settings import NO_COLOCATION, EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.engine.device import devices
from kvrelay.engine.memory import sizing

GROUP = KVCacheSpec("full", 32, 8, 128, 16, "bfloat16")
GIB = 1 << 30


@pytest.fixture
def old_driver(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_gpu_device_files", lambda: [Path("/dev/nvidia0")])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("too old")))


@pytest.mark.parametrize("wanted", ["auto", "cuda"])
def test_a_gpu_that_torch_cannot_use_is_an_error_with_its_cause(old_driver, wanted):
    with pytest.raises(ConfigError, match=r"too old.*CUDA 13\.0.*--device cpu"):
        devices.choose_device(wanted)


def test_the_cpu_serves_if_it_is_asked_for_or_the_gpu_is_hidden(old_driver, monkeypatch):
    assert devices.choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device("auto").type == "cpu"


def test_a_cpu_build_of_torch_beside_a_gpu_says_so(old_driver, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    devices._warn_of_cpu_build.cache_clear()
    assert devices.choose_device("auto").type == "cpu"
    assert "RUNNING ON THE CPU" in caplog.text


def hisparse_pages(monkeypatch, host_gib, **flags):
    """The device pool's and the host pool's, beside an 80 GiB GPU."""
    monkeypatch.setattr(sizing, "available_memory_bytes", lambda: host_gib * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (64 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 16 * GIB)
    settings = EngineSettings(enable_hisparse=True, **flags)
    proportions = sizing.PoolProportions((GROUP,), settings, torch.device("cuda"))
    device_pages = sizing.count_device_pages(proportions, [GROUP], NO_COLOCATION)
    return device_pages, sizing.count_host_pages(GROUP, settings, device_pages, NO_COLOCATION)


@pytest.mark.parametrize("host_gib", [32, 128, 2048])
def test_hisparses_default_host_pool_is_at_least_twice_its_device_pool(monkeypatch, host_gib):
    device_pages, host_pages = hisparse_pages(monkeypatch, host_gib)
    assert 2 * device_pages <= host_pages <= host_gib * GIB / 4 / GROUP.page_bytes


def test_hisparses_default_host_pool_holds_a_device_pool_of_a_given_size(monkeypatch):
    assert hisparse_pages(monkeypatch, 128, max_total_tokens=16 * 20_000) == (20_000, 20_000)
    with pytest.raises(ConfigError, match="host pool is at least as large as --max-total-tokens"):
        hisparse_pages(monkeypatch, 32, max_total_tokens=16 * 20_000)
