"""kvrelay without Linux's facilities. tests/support/as_macos.py says what is taken away."""

import mmap
import os
import shutil
from pathlib import Path
from unittest import mock

import psutil
import pytest

from kvrelay.engine.weights.gguf_part import OpenPart
from tests.support import as_macos
from tests.support.gguf_files import write_gguf
from tests.support.models import random_tokens
from tests.support.needs import need_module
from tests.support.programs import environment, run, served


@pytest.fixture
def macos(tmp_path):
    """The environment variables that take the facilities away."""
    (folder := tmp_path / "macos").mkdir()
    shutil.copy(as_macos.__file__, folder / "sitecustomize.py")
    return {"PYTHONPATH": str(folder)}


def test_cores_and_memory_are_counted_without_affinity_or_cgroups(macos):
    script = """
from kvrelay.common import machine
assert not hasattr(machine.os, "sched_getaffinity")
assert not list(machine._cgroups(machine.Path("/"), "memory"))
print(machine.usable_cores(), machine.available_memory_bytes() > 0)
"""
    result = run("python", "-P", "-c", script, env=environment(**macos))
    assert result.stdout.split() == [str(psutil.cpu_count(logical=False)), "True"], result.stderr


def test_a_gguf_tensor_of_3_gib_is_read_in_calls_that_macos_accepts(monkeypatch):
    sizes = []

    def preadv(fd, buffers, position):
        assert position == sum(sizes)
        sizes.append(sum(map(len, buffers)))
        return sizes[-1]

    monkeypatch.setattr(os, "preadv", preadv)
    OpenPart._read_into(mock.Mock(), memoryview(mmap.mmap(-1, 3 << 30)), 0)
    assert sum(sizes) == 3 << 30
    assert max(sizes) < 1 << 31


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["safetensors", "gguf"])
def test_serve_hands_off_over_tcp_and_gives_the_models_tokens(tiny, macos, tmp_path, weights):
    model = tiny() if weights == "safetensors" else write_gguf(tiny(), tmp_path / "model.gguf")
    options = ["--device", "cpu", "--dtype", "float32", "--max-local-prefill-tokens", 0]
    with served(model.folder, *options, env=macos) as (server, api):
        prompt = random_tokens(40, 0)
        tiny().assert_greedy(prompt, api.generate(prompt), 8)
        assert api.total("decode-0", "received_tokens") == {"tcp": 39}
        for process in psutil.Process(server.process.pid).children(recursive=True):
            assert "memfd:kvrelay" not in Path(f"/proc/{process.pid}/maps").read_text()
        api.assert_clean()
        assert "Traceback" not in server.log
    assert server.process.returncode == 0


@pytest.mark.slow
def test_by_default_both_roles_run_on_mlx_and_pair(tiny, macos):
    need_module("mlx", "mlx")
    with served(tiny().folder, "--device", "auto", env=macos) as (server, api):
        prompt = random_tokens(100, 0)
        tiny().assert_greedy(prompt, api.generate(prompt), 8)
        assert api.total("decode-0", "received_tokens") == {"tcp": 99}
        assert server.log.count("in float32 on MLX") == 2
        api.assert_clean()
    assert server.process.returncode == 0
