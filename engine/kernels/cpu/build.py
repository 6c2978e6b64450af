"""Compiles the C++ kernels, once for each version of their source and each instruction set."""

import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import filelock
import torch

from kvrelay.common.errors import ConfigError
from kvrelay.common.machine import cache_folder

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).with_name("csrc")
# Without -ffp-contract=off, the compiler could fuse a multiply and an add in one tile shape but not
# in another. A token's results would then depend on the size of its batch.
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-fPIC", "-pthread"]
_TIMEOUT_S = 300

_AVX512 = ["avx512_f", "avx512_bw", "avx512_dq", "avx512_vl", "fma3"]
_AVX512_FLAGS = ["-DKV_AVX512", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]
_VNNI, _VNNI_FLAGS = [*_AVX512, "avx512_vnni"], [*_AVX512_FLAGS, "-DKV_VNNI", "-mavx512vnni"]
_AVX2, _AVX2_FLAGS = ["avx2", "fma3", "f16c"], ["-DKV_AVX2", "-mavx2", "-mfma", "-mf16c"]
# For each instruction set, fastest first: the CPU features that it needs, and its compiler flags.
INSTRUCTION_SETS: dict[str, tuple[list[str], list[str]]] = {
    "avx512bf16": ([*_VNNI, "avx512_bf16"], [*_VNNI_FLAGS, "-DKV_BF16_DOT", "-mavx512bf16"]),
    "avx512vnni": (_VNNI, _VNNI_FLAGS),
    "avx512": (_AVX512, _AVX512_FLAGS),
    "avxvnni": ([*_AVX2, "avx_vnni"], [*_AVX2_FLAGS, "-DKV_VNNI", "-mavxvnni"]),
    "avx2": (_AVX2, _AVX2_FLAGS),
    "neondot": (["neon", "dot"], ["-DKV_NEON_DOT", "-march=armv8.2-a+dotprod"]),
    "portable": ([], []),
}


def runnable_instruction_sets() -> list[str]:
    """The instruction sets that this CPU can run, fastest first."""
    features = torch.cpu.get_capabilities()
    return [name for name, (needs, _) in INSTRUCTION_SETS.items() if all(map(features.get, needs))]


class UnwritableFolderError(ConfigError):
    """The folder for the built library cannot be written."""


def build(flags: list[str], folder: Path | None = None) -> Path:
    """Return the library for these compiler flags, and compile it first if it does not exist.

    The library is kept in `folder`, or else in the user's cache. If several workers ask at once,
    one compiles and the others wait.
    """
    digest = hashlib.sha256(repr((FLAGS, flags, platform.machine(), platform.libc_ver())).encode())
    for path in sorted([*SOURCES.rglob("*.cpp"), *SOURCES.rglob("*.h")]):
        digest.update(path.read_bytes())
    folder = folder or cache_folder() / "kvrelay"
    library = folder / f"kernels-{digest.hexdigest()[:16]}.so"
    try:
        if library.exists():
            return library
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # Raises if the folder is not writable.
    except OSError as error:
        raise UnwritableFolderError(f"{folder} cannot be written ({error.strerror})") from error
    try:
        with filelock.FileLock(library.with_suffix(".lock"), timeout=_TIMEOUT_S):
            if not library.exists():
                _compile(flags, library)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ConfigError(f"the CPU kernels could not be built: {error}") from error
    return library


def _compile(flags: list[str], library: Path) -> None:
    logger.info("building the CPU kernels, once, as %s", library)
    # An interrupted build must not leave half a library under the real name.
    partial = library.with_suffix(".partial")
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    sources = sorted(map(str, SOURCES.rglob("*.cpp")))
    result = subprocess.run(
        [*compiler, *FLAGS, *flags, "-shared", *sources, "-o", str(partial)],
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_S,
    )
    if result.returncode != 0:
        raise ConfigError(f"{compiler[0]} could not build the CPU kernels: {result.stderr[-1000:]}")
    partial.replace(library)
