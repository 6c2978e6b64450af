"""Allocates large blocks of host memory, which start as zeros and use no RAM until touched."""

import contextlib
import ctypes
import mmap
import os
import sys
import weakref

import torch
from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.common.fixed_mmap import map_memory

_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # From Linux's headers. Python's mmap module does not have it.
_CUDA_PORTABLE_AND_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped


def map_private(num_bytes: int) -> mmap.mmap:
    """Map memory that only this process sees, in huge pages where the system has them."""
    try:
        memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise ConfigError(f"cannot reserve {num_bytes >> 20} MiB of memory: {error}") from error
    if sys.platform == "linux":
        # The C++ kernels stream through this memory, and each small page would cost a TLB miss.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def release_freed_memory() -> None:
    """Return to the system the memory that glibc's malloc has kept from freed tensors.

    A small allocation that outlives a large one can keep the heap from shrinking. Other C libraries
    have no `malloc_trim`.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def pin(memory: Tensor, owner: object) -> None:
    """Pin (page-lock) a tensor's host memory in place for CUDA, for as long as `owner` lives."""
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    address, num_bytes = memory.data_ptr(), memory.nbytes
    if code := int(runtime.cudaHostRegister(address, num_bytes, _CUDA_PORTABLE_AND_MAPPED)):
        raise ConfigError(f"CUDA cannot pin {num_bytes >> 20} MiB of host memory (error {code})")
    # The finalizer holds `memory`, so the memory is not unmapped while it is registered with CUDA.
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False


def map_to_gpu(memory: Tensor, device: torch.device) -> Tensor:
    """Pin host memory, and return its bytes as a CUDA tensor that kernels reach over PCIe."""
    return torch.as_tensor(_PinnedBytes(memory), device=device)


class _PinnedBytes:
    """Presents pinned host memory to torch as a CUDA array.

    The tensor that torch makes from this object keeps it alive, so the memory stays pinned.
    """

    def __init__(self, memory: Tensor) -> None:
        pin(memory, owner=self)
        self.__cuda_array_interface__ = {
            "shape": (memory.nbytes,),
            "typestr": "|u1",
            "data": (memory.data_ptr(), False),
            "version": 2,
        }


class SharedMemory:
    """Memory that other processes can map through `fd`, a Linux memfd.

    A memfd has no path, so it cannot outlive its users, and the size of /dev/shm does not limit it.
    """

    def __init__(self, num_bytes: int, name: str = "kvrelay-pool") -> None:
        """`name` is only a label, which /proc shows."""
        self._file_bytes = file_bytes = -(-num_bytes // _HUGE_PAGE) * _HUGE_PAGE
        self.fd = os.memfd_create(name)
        weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, file_bytes)
        # Huge pages need an address that is a multiple of their size.
        self._mapping = map_private(file_bytes + _HUGE_PAGE)
        address = torch.frombuffer(self._mapping, dtype=torch.uint8).data_ptr()
        # Offsets in `_mapping`: where the memfd starts, and how far huge pages have been requested.
        self._start = self._huge_until = -address % _HUGE_PAGE
        self._address = address + self._start
        map_memory(self._address, file_bytes, mmap.MAP_SHARED, self.fd)
        self.bytes = memoryview(self._mapping)[self._start : self._start + num_bytes]

    def replace_read_only(self, fd: int) -> None:
        """Free this memory, and put the memfd `fd`, which must have the same size, in its place."""
        map_memory(self._address, self._file_bytes, mmap.MAP_SHARED, fd, mmap.PROT_READ)
        os.dup2(fd, self.fd, inheritable=False)
        self._huge_until = self._start

    def use_huge_pages(self, num_bytes: int) -> None:
        """Back the first `num_bytes` with huge pages.

        By default Linux ignores MADV_HUGEPAGE for a memfd, so each huge page is requested with
        MADV_COLLAPSE. Threads that race here only repeat some of the work.
        """
        while (at := self._huge_until) < self._start + num_bytes:
            _ = self._mapping[at]  # MADV_COLLAPSE needs at least one resident page.
            with contextlib.suppress(OSError):  # Before Linux 6.1, or with no huge page free.
                self._mapping.madvise(_MADV_COLLAPSE, at, _HUGE_PAGE)
            self._huge_until = at + _HUGE_PAGE
