"""Picks the kernels for this CPU, once, at start-up."""

import logging
import tempfile
from pathlib import Path

import torch

from kvrelay.common.errors import ConfigError
from kvrelay.engine.kernels.base import Kernels
from kvrelay.engine.kernels.cpu.build import (
    INSTRUCTION_SETS,
    UnwritableFolderError,
    build,
    runnable_instruction_sets,
)
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from kvrelay.engine.kernels.reference.kernels import TorchKernels

logger = logging.getLogger(__name__)


def cpu_kernels(wanted: str, num_threads: int) -> Kernels:
    """Build the kernels that `--cpu-kernels` names, or raise `ConfigError`.

    Only "auto" falls back: to each slower instruction set in turn, and finally to plain torch.
    """
    runnable = runnable_instruction_sets()
    if wanted in INSTRUCTION_SETS and wanted not in runnable:
        raise ConfigError(f"this CPU cannot run --cpu-kernels {wanted}, only {', '.join(runnable)}")
    failure = None
    for name in (name for name in runnable if wanted in ("auto", name)):
        try:
            kernels = _load_cpu_kernels(name, num_threads)
        except ConfigError as error:
            if wanted == name:
                raise
            failure = error  # An old compiler may still manage the next instruction set.
            continue
        if failure:
            logger.warning("using the slower %s kernels, because %s", name, failure)
        # Torch's own threads would spin on the cores that the C++ thread pool needs.
        torch.set_num_threads(1)
        return kernels
    if failure:
        logger.warning(
            "using plain torch, which is several times slower, because %s. "
            "Install a C++ compiler as `c++`, or name one in CXX.",
            failure,
        )
    torch.set_num_threads(num_threads)
    return TorchKernels(torch.float32)


def _load_cpu_kernels(name: str, num_threads: int) -> CpuKernels:
    flags = INSTRUCTION_SETS[name][1]
    try:
        return CpuKernels(name, build(flags), num_threads)
    except UnwritableFolderError as error:
        logger.warning(
            "building the CPU kernels at every start, because %s. "
            "To keep them, set XDG_CACHE_HOME to a folder that can be written.",
            error,
        )
    with tempfile.TemporaryDirectory() as folder:  # A loaded library outlives its file.
        return CpuKernels(name, build(flags, Path(folder)), num_threads)
