import logging
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvrelay.common.errors import ConfigError
from kvrelay.engine.kernels.choose import cpu_kernels
from kvrelay.engine.kernels.cpu import build
from tests.support.needs import need_compiler


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Makes a shell script the compiler, with an empty cache. `$out` is its output file."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "cxx"))

    def install(script):
        (tmp_path / "cxx").write_text(f"#!/bin/sh\nfor out; do :; done\n{script}\n")
        (tmp_path / "cxx").chmod(0o755)

    return install


@pytest.mark.slow
def test_workers_that_start_together_build_once(compiler, tmp_path):
    compiler(f'echo run >> "{tmp_path}/runs"; sleep 3; touch "$out"')
    command = [sys.executable, "-c", f"import {build.__name__} as b; print(b.build([]))"]
    with ThreadPoolExecutor(3) as pool:
        libraries = set(pool.map(subprocess.check_output, [command] * 3))
    assert len(libraries) == 1
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_failed_build_leaves_no_library(compiler, tmp_path):
    compiler('touch "$out"; echo out of disk >&2; exit 1')
    with pytest.raises(ConfigError, match="out of disk"):
        build.build([])
    assert not list(tmp_path.rglob("*.so"))


@pytest.mark.usefixtures("compiler")
def test_without_a_compiler_auto_falls_back_to_torch_and_says_so(caplog):
    with caplog.at_level(logging.WARNING):
        assert cpu_kernels("auto", 1).name == "torch"
    assert "Install a C++ compiler" in caplog.text
    with pytest.raises(ConfigError, match="could not be built"):
        cpu_kernels("portable", 1)


def test_a_home_that_cannot_be_written_still_gets_the_fast_kernels(
    request, tmp_path, monkeypatch, caplog
):
    need_compiler()
    best = build.runnable_instruction_sets()[0]
    built = build.build(build.INSTRUCTION_SETS[best][1])
    request.getfixturevalue("compiler")(f'cp "{built}" "$out"')
    (home := tmp_path / "home").touch()  # Not even root can make a folder inside a file.
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CACHE_HOME")
    kernels = cpu_kernels("auto", 1)
    assert kernels.name == best
    assert kernels.linear(torch.ones(1, 2), None)(torch.ones(1, 2)).item() == 2
    assert "XDG_CACHE_HOME" in caplog.text
    assert "compiler" not in caplog.text


def test_auto_takes_the_best_that_the_cpu_runs(monkeypatch):
    need_compiler()
    assert cpu_kernels("auto", 1).name == build.runnable_instruction_sets()[0]
    has = dict.fromkeys(build.INSTRUCTION_SETS["avx512"][0] + ["avx2", "f16c"], True)
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: has)
    assert build.runnable_instruction_sets() == ["avx512", "avx2", "portable"]
    with pytest.raises(ConfigError, match="cannot run --cpu-kernels avx512bf16"):
        cpu_kernels("avx512bf16", 1)


@pytest.mark.slow
def test_the_best_build_for_this_architecture_compiles_even_if_this_cpu_lacks_it():
    need_compiler()
    best = "avx512bf16" if platform.machine() == "x86_64" else "portable"
    assert build.build(build.INSTRUCTION_SETS[best][1]).stat().st_size > 0
