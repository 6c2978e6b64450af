"""Checks and benchmarks the CUDA path, and writes one report. It needs no network.

Each part runs in a process of its own, so a failure or a hang in one leaves the rest to run.
"""

import argparse
import contextlib
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import torch
from torch.torch_version import TorchVersion

ROOT = Path(__file__).parents[1]
_PART_LIMIT_S = 12 * 60
_WHOLE_LIMIT_S = 30 * 60
_STUCK_TEST_S = 240
_REPORTING_S = 5  # For pytest to write its results, once it is interrupted.
_OUTPUT_CHARS = 6000  # The report keeps this much of the end of a part's output.
_TEST_PROCESSES = 8  # Most of a test's time goes to compiling, on one core.

_ENGINE = ("triton", "safetensors", "psutil", "xxhash")
_ORACLE = (*_ENGINE, "pytest", "hypothesis", "transformers")
_TRANSFER = (*_ORACLE, "cryptography", "grpcio", "httpx", "msgspec", "protobuf", "pyzmq")
_HTTP = ("fastapi", "httptools", "httpx-sse", "prometheus-client", "uvicorn", "uvloop")
_CLUSTER = (*_TRANSFER, *_HTTP, "llguidance")


@dataclass(frozen=True)
class Part:
    """One part of the check: a benchmark, or test files whose tests marked `gpu` run."""

    name: str
    title: str
    needs: tuple[str, ...]  # Packages, as pyproject.toml names them.
    tests: tuple[str, ...] = ()
    benchmark: str = ""
    rehearsal_flags: str = ""  # The benchmark's flags under --rehearse: a tiny run on the CPU.


PARTS = (
    Part("kernels", "Each kernel against the reference", _ORACLE,
         ("tests/gpu/test_kernels.py", "tests/gpu/test_experts.py", "tests/gpu/test_delta_net.py",
          "tests/gpu/test_sampling.py")),
    Part("models", "Whole models against transformers", _ORACLE,
         ("tests/gpu/test_model.py", "tests/engine/memory/test_aux_pools.py")),
    Part("cluster", "A split cluster on one GPU, and a killed worker", _CLUSTER,
         ("tests/gpu/test_cluster.py",)),
    Part("memory", "HiSparse and the tiers", _ORACLE, ("tests/gpu/test_hisparse_and_tiers.py",)),
    Part("transfers", "Staging buffers, checksums and NCCL", _TRANSFER,
         ("tests/transfer/test_gpu_pools.py", "tests/transfer/test_gpu_handoffs.py")),
    Part("quantization", "Quantized weights", _TRANSFER,
         ("tests/engine/quantization/test_quantization.py",)),
    Part("engine-speed", "An 8B-shaped model against the card's limits", _ENGINE, benchmark="gpu",
         rehearsal_flags="--device cpu --shape tiny --variants default --batches 2 --context 20 "
         "--prompt-tokens 40 --steps 2 --rounds 1"),
    Part("attention-speed", "Attention against torch's SDPA", _ENGINE, benchmark="gpu_attention",
         rehearsal_flags="--device cpu --shape tiny --rounds 1"),
    Part("matmul-speed", "Quantized products against bfloat16", _ENGINE, benchmark="gpu_matmul",
         rehearsal_flags="--device cpu --hidden 64 --rows 1 --rounds 1"),
    Part("layer-speed", "Experts, DeltaNet and latent attention against torch", _ENGINE,
         benchmark="gpu_layers", rehearsal_flags="--device cpu --shape tiny --rounds 1"),
)  # fmt: skip


@dataclass(frozen=True)
class Outcome:
    """The result of one part, as the report shows it."""

    verdict: str  # "passed", "FAILED" or "not run"
    summary: str = ""
    details: str = ""  # Markdown.


def run_part(part: Part, args: argparse.Namespace, limit_s: float) -> Outcome:
    if missing := list(filter(None, map(_unmet_requirement, part.needs))):
        return Outcome("not run", f"needs {', '.join(missing)}")
    if limit_s <= 0:
        return Outcome("FAILED", f"the check's {_WHOLE_LIMIT_S // 60} minutes were over")
    with tempfile.TemporaryDirectory(prefix="kvrelay-") as folder:
        results = Path(folder) / "results.xml"
        status, output = _run(_command(part, args, results), limit_s, rehearse=args.rehearse)
        log = f"```\n{output[-_OUTPUT_CHARS:].strip()}\n```"
        if status is None:
            so_far = _test_outcome(results, 1, log).details if results.exists() else log
            return Outcome("FAILED", f"stopped after {limit_s:.0f} s", so_far)
        if part.benchmark and not status:
            return Outcome("passed", details=output[max(output.find("\n\n"), 0) :].strip())
        if not results.exists():
            return Outcome("FAILED", f"exit status {status}", log)
        return _test_outcome(results, status, log)


def _version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def _unmet_requirement(package: str) -> str | None:
    """The requirement, if the package is missing or older than pyproject.toml allows."""
    floor = re.search(rf'"({package}>=([\d.]+))', (ROOT / "pyproject.toml").read_text())
    if (version := _version(package)) and not (floor and TorchVersion(version) < floor[2]):
        return None
    return floor[1] if floor else package


def _command(part: Part, args: argparse.Namespace, results: Path) -> list[str]:
    if part.benchmark:
        flags = part.rehearsal_flags.split() if args.rehearse else []
        return [sys.executable, "-m", f"benchmarks.{part.benchmark}", *flags]
    command = [sys.executable, "-m", "pytest", *part.tests, "-m", "gpu", "-v", "--tb=short"]
    command += ["-o", f"faulthandler_timeout={_STUCK_TEST_S}"]
    command += [f"--junitxml={results}", "--rehearse" if args.rehearse else "--full"]
    processes = min((os.cpu_count() or 1) // 2, _TEST_PROCESSES)
    if processes > 1 and _version("pytest-xdist"):
        command += ["-n", str(processes)]
        if _version("pytest-timeout"):  # It ends the stuck test's process, which xdist replaces.
            command += [f"--timeout={_STUCK_TEST_S}", "--timeout-method=thread"]
    return command + (["--full"] if args.rehearse and args.full else [])


def _run(command: list[str], limit_s: float, *, rehearse: bool) -> tuple[int | None, str]:
    """The exit status, or None if the command ran out of time, and the command's output."""
    environment = os.environ | {"TRITON_INTERPRET": str(int(rehearse)), "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        status = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(limit_s - _REPORTING_S)
        finally:
            if status is None:
                _end_with_descendants(process)
        log.seek(0)
        return status, log.read()


def _end_with_descendants(process: "subprocess.Popen[bytes]") -> None:
    """Interrupt the process, and then kill it and all its descendants.

    A test's workers are in process sessions of their own, and would otherwise keep their GPU
    memory.
    """
    import psutil  # Every part needs it, so a part that has started can count on it.

    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_REPORTING_S)
    process.kill()
    process.wait()
    for descendant in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()


def _test_outcome(results: Path, status: int, log: str) -> Outcome:
    passed, failed, not_run = 0, [], Counter[str]()
    for case in ElementTree.parse(results).iter("testcase"):
        if case.find("failure") is not None or case.find("error") is not None:
            failed.append(f"- FAILED: `{case.get('name')}`")
        elif (skipped := case.find("skipped")) is not None:
            not_run[skipped.get("message", "")] += 1
        else:
            passed += 1
    summary = f"{passed} passed, {len(failed)} failed, {not_run.total()} not run"
    details = "\n".join(failed + [f"- {count} not run: {why}" for why, count in not_run.items()])
    if status:
        return Outcome("FAILED", summary, f"{details}\n\n{log}")
    return Outcome("passed" if passed else "not run", summary, details)


def report(outcomes: list[tuple[Part, Outcome, float]], *, rehearse: bool) -> str:
    machine = "a CPU, as a rehearsal" if rehearse else torch.cuda.get_device_name()
    packages = filter(_version, ("triton", "transformers"))
    versions = ", ".join(f"{name} {_version(name)}" for name in packages)
    lines = ["# GPU check", "", f"On {machine}, with torch {torch.__version__}, {versions}.", ""]
    lines += ["| Part | Result | | Seconds |", "|---|---|---|---|"]
    for part, outcome, seconds in outcomes:
        lines.append(f"| {part.title} | {outcome.verdict} | {outcome.summary} | {seconds:.0f} |")
    for part, outcome, _ in outcomes:
        lines += ["", f"## {part.title}", "", outcome.details] if outcome.details else []
    return "\n".join(lines) + "\n"


def main() -> None:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(prog="./run gpu-check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at a tiny size")
    parser.add_argument("--full", action="store_true", help="rehearse the slow tests too")
    parser.add_argument("--parts", nargs="+", choices=names, default=names, help="to run")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), help="to write")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. To try the check here, add --rehearse.")
    outcomes: list[tuple[Part, Outcome, float]] = []
    deadline_s = time.monotonic() + _WHOLE_LIMIT_S
    for part in (part for part in PARTS if part.name in args.parts):
        started_s = time.monotonic()
        outcome = run_part(part, args, min(_PART_LIMIT_S, deadline_s - started_s))
        outcomes.append((part, outcome, time.monotonic() - started_s))
        print(f"{part.title}: {outcome.verdict}. {outcome.summary}", flush=True)
        args.report.write_text(report(outcomes, rehearse=args.rehearse))  # In case it is cut short.
    print(f"The report is in {args.report}")
    sys.exit(int(any(outcome.verdict == "FAILED" for _, outcome, _ in outcomes)))


if __name__ == "__main__":
    main()
