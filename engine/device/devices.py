"""Resolves `--device` to a torch device, and explains why a GPU that is present cannot be used."""

import functools
import logging
import os
from pathlib import Path

import torch

from kvrelay.common.errors import ConfigError

logger = logging.getLogger(__name__)


def choose_device(wanted: str) -> torch.device:
    """Resolve `--device` to the device of torch's tensors, which beside MLX is the CPU.

    "auto" never ignores a GPU silently, because a CPU would serve a hundred times slower.
    """
    if wanted in ("cpu", "mlx"):
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if torch.version.cuda and _has_visible_gpu():
        raise ConfigError(
            f"this machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it: "
            f"{_why_cuda_fails()} Install a driver for CUDA {torch.version.cuda} and put its "
            "libcuda.so.1 on the library path, install a torch built for the driver that is here, "
            "or pass --device cpu."
        )
    if torch.version.hip and _has_visible_amd_gpu():
        raise ConfigError(
            f"this machine has an AMD GPU, but torch {torch.__version__} cannot use it: "
            f"{_why_cuda_fails()} Give this account access to /dev/kfd and /dev/dri (the groups "
            "render and video), or pass --device cpu."
        )
    if wanted == "cuda":
        raise ConfigError(f"--device cuda was asked for, but torch {torch.__version__} sees no GPU")
    if _has_visible_gpu():
        _warn_of_cpu_build()
    return torch.device("cpu")


def _has_visible_gpu() -> bool:
    """Look for a GPU's device file, which exists even if the driver's libraries are unusable."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    return not hidden and bool(_gpu_device_files())


def _has_visible_amd_gpu() -> bool:
    lists = (os.environ.get(f"{runtime}_VISIBLE_DEVICES") for runtime in ("HIP", "ROCR", "CUDA"))
    return not {"", "-1"}.intersection(lists) and Path("/dev/kfd").exists()


def _gpu_device_files() -> list[Path]:
    return list(Path("/dev").glob("nvidia[0-9]*"))


def _why_cuda_fails() -> str:
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        return str(error).rstrip(".") + "."
    return "CUDA reports no device."


@functools.cache
def _warn_of_cpu_build() -> None:
    logger.warning(
        "RUNNING ON THE CPU, though this machine has an NVIDIA GPU: torch %s was built without "
        "CUDA. Install torch's CUDA build, or pass --device cpu.",
        torch.__version__,
    )
