"""`./run`'s decisions. `.ci/run` is what runs it for real, from a clean clone."""

import importlib.machinery
import shutil
import tomllib
import types

import pytest

from tests.support.programs import ROOT


@pytest.fixture
def script(tmp_path):
    """A copy of `./run` that notes its commands instead of running them."""
    for name in ("run", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    script = types.ModuleType("run")
    script.__file__ = str(tmp_path / "run")
    importlib.machinery.SourceFileLoader("run", script.__file__).exec_module(script)
    script.log, script.failing, script.interrupted = [], "nothing", "nothing"

    def note(*command):
        script.log.append(line := " ".join(map(str, command[1:])))
        if "-m venv" in line:
            script.BIN.mkdir()
            script.PYTHON.touch()
        if script.interrupted in line:
            raise KeyboardInterrupt
        return script.PYTHON.exists() and script.failing not in line

    script.call = script.succeeds = note
    script.sys = types.SimpleNamespace(platform="linux", executable="python", stderr=None)
    script.has_nvidia_driver = lambda: False
    return script


def installs(script):
    return [line.removeprefix("-m pip install ") for line in script.log if "pip install" in line]


def test_without_a_driver_torch_comes_from_disk_or_else_the_cpu_index(script):
    script.failing = "--no-index"
    script.install()
    assert installs(script) == [
        "--no-deps torch==2.13.0+cpu --no-index",
        "--no-deps torch==2.13.0+cpu --index-url https://download.pytorch.org/whl/cpu",
        "--quiet torch==2.13.0 --editable .",
    ]


def test_with_a_driver_it_installs_the_cuda_extra(script):
    script.has_nvidia_driver = lambda: True
    script.install("dev")
    assert installs(script) == ["--quiet torch==2.13.0 --editable .[cuda,dev]"]


def test_a_rocm_build_of_torch_is_not_replaced(script):
    (script.VENV / "lib/python3.12/site-packages/torch-2.13.0+rocm7.2.dist-info").mkdir(
        parents=True
    )
    script.BIN.mkdir()
    script.PYTHON.touch()
    script.install()
    assert installs(script) == ["--quiet torch==2.13.0 --editable ."]


def test_on_macos_torch_comes_from_pypi(script):
    script.sys.platform = "darwin"
    script.install()
    [command] = installs(script)
    assert command.startswith("--quiet torch==2.13.0 --editable .")


def test_it_installs_again_only_for_a_new_extra_or_a_changed_project(script):
    def runs_pip(*extras):
        script.log.clear()
        script.install(*extras)
        return bool(installs(script))

    assert [runs_pip(), runs_pip(), runs_pip("dev"), runs_pip()] == [True, False, True, False]
    (script.ROOT / "pyproject.toml").write_text("changed")
    assert runs_pip()
    assert installs(script)[-1].endswith(".[dev]")


def test_an_interrupted_install_starts_over(script):
    script.interrupted = "--editable"
    with pytest.raises(KeyboardInterrupt):
        script.install()
    (half := script.VENV / "lib" / "half-a-package").mkdir(parents=True)
    script.interrupted = "nothing"
    script.install()
    assert not half.exists()
    assert sum("--editable" in line for line in script.log) == 2


def test_setup_gives_editors_a_plain_path_for_every_folder_of_the_package(script):
    folders = ["router", "engine", "proto"]
    for folder in folders:
        (script.ROOT / folder).mkdir()
    script.setup([])
    script.setup([])
    [path] = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["pyright"]["extraPaths"]
    for folder in folders:
        assert (script.ROOT / path / "kvrelay" / folder).samefile(script.ROOT / folder)
