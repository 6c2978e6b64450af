"""Uploads small arrays to a device, without waiting for the kernels already queued there."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload_source(values: NDArray[Any], device: torch.device) -> Tensor:
    """Return `values` as a host tensor from which a copy to `device` can be queued.

    For a GPU that is pinned memory: a copy from pageable memory may wait for queued kernels.
    """
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return upload_source(values, device).to(device, non_blocking=True)


def upload_int32(values: Sequence[int], device: torch.device) -> Tensor:
    return upload(np.array(values, np.int32), device)


def upload_padded(lists: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Upload lists of different lengths as one int32 matrix, padded with zeros."""
    table = np.zeros((len(lists), max(map(len, lists))), dtype=np.int32)
    for row, values in zip(table, lists, strict=True):
        row[: len(values)] = values
    return upload(table, device)


def make_queue_waiter(device: torch.device) -> Callable[[], None]:
    """Return a function that waits for the work queued on `device` so far, but no later work.

    On a GPU this records a CUDA event. On a CPU nothing is queued, so the function does nothing.
    """
    if device.type != "cuda":
        return lambda: None
    wait: Callable[[], None] = torch.cuda.current_stream(device).record_event().synchronize
    return wait


def wait_for_queued_work(device: torch.device) -> None:
    """Block until the work queued on `device` so far has finished."""
    make_queue_waiter(device)()
