"""`./run gpu-check`, on a machine that need not have a GPU."""

import re
import sys
import textwrap

import psutil
import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import Part
from tests.support.marks import slow
from tests.support.needs import need_module
from tests.support.programs import ROOT, is_running, run, wait_for


def verdicts_in(report):
    return re.findall(r"^\| .+? \| (passed|FAILED|not run) \|", report, re.MULTILINE)


@pytest.mark.timeout(1300)
@pytest.mark.parametrize("flags", [[], slow(["--full"])], ids=["quick", "full"])
def test_the_rehearsal_passes_every_part_that_a_cpu_can_run(tmp_path, flags):
    need_module("triton", "cuda")
    path = tmp_path / "report.md"
    command = ROOT / "run", "gpu-check", "--rehearse", "--report", path, *flags
    result = run("python", *command, timeout=1250)
    report = path.read_text()
    assert result.returncode == 0, report
    assert verdicts_in(report) == ["passed"] * 4 + ["not run"] * 2 + ["passed"] * 4
    assert re.search(r"^\| Experts, mxfp4, 1 rows \| \d", report, re.MULTILINE)
    assert re.search(r"^\| Decode, 2 x 40 \| \d", report, re.MULTILINE)


def test_the_check_reports_a_failure_a_hang_and_a_missing_package_and_goes_on(
    tmp_path, monkeypatch
):
    def part(name, body, needs=()):
        source = f"import pytest\n@pytest.mark.gpu\ndef test_{name}():\n"
        (path := tmp_path / f"test_{name}.py").write_text(source + textwrap.indent(body, "    "))
        return Part(name, name, needs, (str(path),))

    pid_file, report = tmp_path / "pid", tmp_path / "report.md"
    hang = (
        "import pathlib, subprocess\n"
        "worker = subprocess.Popen(['sleep', '300'], start_new_session=True)\n"
        f"pathlib.Path({str(pid_file)!r}).write_text(str(worker.pid))\n"
        "worker.wait()"
    )
    parts = [
        part("wrong", "assert 2 + 2 == 5"),
        part("stuck", hang),
        part("unmet", "assert False", needs=("no-such-package", "psutil", "xxhash")),
        part("right", "assert 2 + 2 == 4"),
    ]
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--rehearse', action='store_true')"
    )
    monkeypatch.setattr(gpu_check, "PARTS", parts)
    version = gpu_check._version
    monkeypatch.setattr(gpu_check, "_version", lambda p: "0.9" if p == "xxhash" else version(p))
    monkeypatch.setattr(gpu_check, "_PART_LIMIT_S", 15)
    monkeypatch.setattr(gpu_check, "_TEST_PROCESSES", 1)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(sys, "argv", ["gpu-check", "--rehearse", "--report", str(report)])
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main()
    assert verdicts_in(text := report.read_text()) == ["FAILED", "FAILED", "not run", "passed"]
    for expected in (
        "FAILED: `test_wrong`",
        "stopped after 15 s",
        "::test_stuck",
        "needs no-such-package, xxhash>=",
    ):
        assert expected in text
    pid = int(pid_file.read_text())
    wait_for(
        lambda: not (psutil.pid_exists(pid) and is_running(psutil.Process(pid))), "its end", 10
    )


def test_the_benchmark_of_the_hosts_time_reports_both_kinds_of_stream():
    need_module("triton", "cuda")
    flags = "--streams", 4, "--context", 32, "--steps", 16
    result = run("python", "-m", "benchmarks.step_overhead", *flags, cwd=ROOT)
    assert len(re.findall(r"^\| [\w ]+ \| \d+\.\d\d \|$", result.stdout, re.MULTILINE)) == 2, result
