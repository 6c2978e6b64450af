"""Large blocks of host memory. Their pages are zero, and cost nothing until first touched."""

import contextlib
import math
import mmap
import os
import sys
import weakref

import torch
from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.common.fixed_mmap import map_memory

_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25
_CUDA_PORTABLE_AND_MAPPED = 3


def map_private(num_bytes: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise ConfigError(f"cannot reserve {num_bytes >> 20} MiB of memory: {error}") from error
    if sys.platform == "linux":
        # Kernels stream through this memory, and small pages would cost them a TLB miss each.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def pin(memory: Tensor, owner: object) -> None:
    """Pins a tensor's host memory in place, for as long as `owner` lives."""
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    address, num_bytes = memory.data_ptr(), memory.nbytes
    if code := int(runtime.cudaHostRegister(address, num_bytes, _CUDA_PORTABLE_AND_MAPPED)):
        raise ConfigError(f"CUDA cannot pin {num_bytes >> 20} MiB of host memory (error {code})")
    # The finalizer holds `memory`, so the address is not unmapped while CUDA still knows it.
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False


def map_to_gpu(memory: Tensor, device: torch.device) -> Tensor:
    """Pins host memory. Returns its bytes as a CUDA tensor, which kernels reach across the bus."""
    return torch.as_tensor(_PinnedBytes(memory), device=device)


class _PinnedBytes:
    """The CUDA tensor that torch makes from this object keeps the object alive."""

    def __init__(self, memory: Tensor) -> None:
        pin(memory, owner=self)
        self.__cuda_array_interface__ = {
            "shape": (memory.nbytes,),
            "typestr": "|u1",
            "data": (memory.data_ptr(), False),
            "version": 2,
        }


class SharedMemory:
    """Memory in a nameless file, on Linux.

    Having no name, it cannot outlive its users, and the size of /dev/shm does not limit it.
    """

    def __init__(self, num_bytes: int) -> None:
        whole = -(-num_bytes // _HUGE_PAGE) * _HUGE_PAGE
        self.fd = os.memfd_create("kvrelay-pool")
        weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, whole)
        # Huge pages need an address that is a multiple of their size.
        self._space = map_private(whole + _HUGE_PAGE)
        address = torch.frombuffer(self._space, dtype=torch.uint8).data_ptr()
        self._start = self._huge_until = -address % _HUGE_PAGE
        map_memory(address + self._start, whole, mmap.MAP_SHARED, self.fd)
        self.bytes = memoryview(self._space)[self._start : self._start + num_bytes]

    def use_huge_pages(self, num_bytes: int) -> None:
        """For the first `num_bytes`. By default Linux gives a file none, however we advise it.

        Threads that race here only repeat some of the work.
        """
        while (at := self._huge_until) < self._start + num_bytes:
            _ = self._space[at]  # There must be something to collapse.
            with contextlib.suppress(OSError):  # Before Linux 6.1, or with no huge page free.
                self._space.madvise(_MADV_COLLAPSE, at, _HUGE_PAGE)
            self._huge_until = at + _HUGE_PAGE


class HostArena:
    """Hands out tensors that live as long as the model, side by side in large blocks."""

    _BLOCK_BYTES = 256 << 20

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        if num_bytes > len(self._rest):
            block = map_private(max(num_bytes, self._BLOCK_BYTES))
            self._rest = torch.frombuffer(block, dtype=torch.uint8)
        taken, self._rest = self._rest[:num_bytes], self._rest[-(-num_bytes // 64) * 64 :]
        return taken.view(dtype).view(shape)
