"""Which tests the quick tier and the full tier select, tried on a suite of four tests."""

import shutil

import pytest

from tests.support.programs import ROOT, run

SUITE = """
import pytest

def test_quick(): ...

@pytest.mark.slow
def test_long(): ...

@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_long_or_not(size): ...
"""
QUICK = ["test_quick", "test_long_or_not[1]"]
SLOW = ["test_long", "test_long_or_not[2]"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], QUICK),
        (["--full"], QUICK + SLOW),
        (["-m", "slow"], SLOW),
        (["tests/test_it.py::test_long_or_not"], ["test_long_or_not[1]", "test_long_or_not[2]"]),
        (["tests/test_it.py::test_long_or_not[2]"], ["test_long_or_not[2]"]),
    ],
)
def test_a_slow_test_runs_only_when_asked_for(tmp_path, arguments, expected):
    (tmp_path / "tests").mkdir()
    for name in ("pyproject.toml", "tests/conftest.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "tests/test_it.py").write_text(SUITE)
    options = ["--collect-only", "--quiet", "--disable-plugin-autoload"]
    listed = run("pytest", *options, *arguments, cwd=tmp_path, check=True).stdout.splitlines()
    assert {line.partition("::")[2] for line in listed if "::" in line} == set(expected)
