"""Picks the `DeviceBackend` for a device."""

import torch

from kvrelay.common.errors import ConfigError
from kvrelay.engine.backends.base import DeviceBackend
from kvrelay.engine.backends.cpu import CpuBackend


def backend_for(device: torch.device) -> DeviceBackend:
    """Return the backend for `device`. CUDA's is imported only here, as Triton is optional."""
    if device.type == "cpu":
        return CpuBackend()
    try:
        from kvrelay.engine.backends.cuda import CudaBackend
    except ImportError as error:
        raise ConfigError(
            f"--device cuda needs Triton ({error}). In a clone, run: pip install '.[cuda]'"
        ) from error
    return CudaBackend(device)
