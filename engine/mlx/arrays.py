"""Copies between torch's tensors in host memory and MLX's arrays.

Both directions go through numpy as bytes, because numpy has no bfloat16.
"""

import mlx.core as mx
import numpy as np
import torch
from torch import Tensor


def to_mlx(tensor: Tensor) -> mx.array:
    """Return a copy of `tensor` that is already evaluated, so that any thread may use it.

    A pending computation belongs to the thread that made it, and the thread that loads the weights
    need not be the one that runs the steps.
    """
    mx.eval(array := to_mlx_without_waiting(tensor))
    return array


def to_mlx_without_waiting(tensor: Tensor) -> mx.array:
    """Return a copy of `tensor` for this thread, without waiting for the step that is running."""
    dtype = getattr(mx, str(tensor.dtype).removeprefix("torch."))
    return mx.array(tensor.contiguous().view(torch.uint8).numpy()).view(dtype)


class HostCopy:
    """An array on its way to the host. Pass `pending` to `mx.async_eval` with the rest of its step.

    `read` then queues no operation of its own, which would have to wait behind the next step.
    """

    def __init__(self, array: mx.array) -> None:
        self._dtype: torch.dtype = getattr(torch, str(array.dtype).removeprefix("mlx.core."))
        self.pending = mx.contiguous(array).view(mx.uint8)

    def read(self) -> Tensor:
        """Wait for the array, and return a copy of it."""
        return torch.from_numpy(np.array(self.pending)).view(self._dtype)
