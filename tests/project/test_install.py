"""kvrelay as others install it: outside the checkout, from a wheel and from a git URL."""

import shutil
import site
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.support.models import random_tokens
from tests.support.needs import need_program
from tests.support.programs import ROOT, run, served

NOT_INSTALLED = {"tests", "benchmarks", "docs", "deploy"}
PIP_OPTIONS = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A new repository with the working tree's files."""
    need_program("git", "install git")
    copy = tmp_path_factory.mktemp("source") / "kvrelay"
    shutil.copytree(
        ROOT,
        copy,
        ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__"),
    )
    call("git", "init", "--quiet", cwd=copy)
    call("git", "add", ".", cwd=copy)
    call(
        "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m.", cwd=copy
    )
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", *PIP_OPTIONS, "--wheel-dir", folder, source)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_file_and_nothing_else(source, wheel):
    paths = [name for name in call("git", "ls-files", cwd=source).split() if "/" in name]
    expected = {f"kvrelay/{name}" for name in paths if name.split("/")[0] not in NOT_INSTALLED}
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name
    } == expected


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_serves_when_installed(source, wheel, tiny, tmp_path, origin):
    # The libraries are borrowed. A folder added like this does not bring its editable installs.
    venv.create(tmp_path / "env", symlinks=True)
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = tmp_path / "env/bin/python"
    target = wheel if origin == "wheel" else f"git+{source.as_uri()}"
    call(python, "-m", "pip", "install", *PIP_OPTIONS, "--ignore-installed", target, cwd=tmp_path)
    where = call(python, "-c", "import kvrelay.engine as e; print(e.__file__)", cwd=tmp_path)
    assert where.startswith(str(packages))
    with served(tiny().folder, program=python.with_name("kvrelay"), cwd=tmp_path) as (_, api):
        prompt = random_tokens(100, origin)
        tiny().assert_greedy(prompt, api.generate(prompt), 8)
        assert api.total("prefill-0", "prefill_tokens") == 99


def test_the_stubs_are_those_of_the_proto_files(source, tmp_path):
    (tmp_path / "kvrelay").symlink_to(source)
    (out := tmp_path / "out").mkdir()
    protos = [f"kvrelay/proto/{path.name}" for path in source.glob("proto/*.proto")]
    run(
        "python",
        "-m",
        "grpc_tools.protoc",
        "-I.",
        f"--python_out={out}",
        *protos,
        cwd=tmp_path,
        check=True,
    )
    made = {path.name: path.read_text() for path in out.rglob("*.py")}
    assert made == {path.name: path.read_text() for path in source.glob("proto/*_pb2.py")}
