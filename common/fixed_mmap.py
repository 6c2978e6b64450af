"""Linux's `mmap` at a chosen address, which Python's module does not offer."""

import ctypes
import mmap

_MAP_FIXED = 0x10


def map_memory(
    address: int | None,
    num_bytes: int,
    flags: int,
    fd: int = -1,
    access: int = mmap.PROT_READ | mmap.PROT_WRITE,
) -> int:
    """Map memory, at `address` if one is given, and return the mapping's address.

    Any mapping that was at `address` is replaced atomically.
    """
    libc_mmap = ctypes.CDLL(None, use_errno=True).mmap
    libc_mmap.restype = ctypes.c_ssize_t
    libc_mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
    flags |= _MAP_FIXED if address else 0
    mapped: int = libc_mmap(address or 0, num_bytes, access, flags, fd, 0)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), f"cannot map {num_bytes >> 20} MiB")
    return mapped
