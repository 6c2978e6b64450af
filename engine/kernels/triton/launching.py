"""What the launchers of several kernels share: the form of operands, and the sizes of blocks."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_IS_INTERPRETED = triton.knobs.runtime.interpret
_ALIGNMENT_BYTES = 16


def kernel_operand(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` contiguous, aligned and in `dtype`. Misalignment would cause a recompile."""
    tensor = tensor.to(dtype).contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT_BYTES else tensor


def dot_dtype(dtype: torch.dtype) -> Any:
    """The Triton dtype of `tl.dot`'s operands in a model of `dtype`."""
    if dtype == torch.float32 or (dtype == torch.bfloat16 and _IS_INTERPRETED):
        return tl.float32  # Triton's interpreter cannot multiply bfloat16.
    return tl.bfloat16 if dtype == torch.bfloat16 else tl.float16


def dot_size(size: int) -> int:
    """Round up to a block size that `tl.dot` accepts: a power of two, and at least 16."""
    return max(int(triton.next_power_of_2(size)), 16)


def dot_precision(dtype: torch.dtype) -> str:
    """The precision of a `tl.dot` on float32 operands.

    A 16-bit model uses TF32, which is faster, and as wide and precise as float16 and bfloat16.
    """
    return "ieee" if dtype == torch.float32 else "tf32"
