"""Host memory for the CPU kernels' weights, of which a machine's workers keep a single copy.

Each process repacks its own weights into *slabs* of shared memory. When a slab is full, the process
labels it with a hash of its content, and looks for an older slab with that hash in the same user's
other processes. If one exists, the process maps it in place of its own. So no worker waits for
another, and a worker only ever shares bytes that equal those it has loaded itself.
"""

import contextlib
import math
import os
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from kvrelay.engine.device.host_memory import SharedMemory, map_private

_NAME = "kvrelay-weights"
_MIN_SLAB_BYTES = 64 << 20
_ALIGNMENT = 64  # A cache line.
_LABEL = struct.Struct("16sQ")  # A slab's last bytes: its hash, and the time of its labeling.


class WeightArena:
    """Allocates tensors side by side in slabs, so that they can share huge pages.

    A tensor must have its final content before the next call to this arena. The arena must live as
    long as its tensors. Only Linux shares the slabs.
    """

    def __init__(self) -> None:
        self._slabs: list[SharedMemory] = []  # Kept so that other processes can find them.
        self._open_shared: SharedMemory | None = (
            None  # The open slab's memory, unless it is private.
        )
        self._total_bytes = 0  # Since the last call to `share`.
        self._open = torch.empty(0, dtype=torch.uint8)  # The slab that is being filled.
        self._used_bytes = 0  # Of the open slab.

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        if self._used_bytes + num_bytes > len(self._open):
            self._finish_slab()
            # A larger model gets larger slabs, since each slab keeps a file descriptor open.
            self._open = self._new_slab(max(num_bytes, _MIN_SLAB_BYTES, self._total_bytes // 16))
        taken = self._open[self._used_bytes : self._used_bytes + num_bytes]
        self._used_bytes += num_bytes + -num_bytes % _ALIGNMENT
        self._total_bytes += num_bytes
        if self._open_shared:
            self._open_shared.use_huge_pages(min(self._used_bytes, len(self._open)))
        return taken.view(dtype).view(shape)

    def share(self) -> None:
        """Finish the open slab, so that all tensors so far can be shared with other processes.

        Later tensors start a new slab, as in a new arena. So two workers cut their layers into
        equal slabs even if only one of the workers loaded an output head before the layers.
        """
        self._finish_slab()
        self._total_bytes = 0

    def _finish_slab(self) -> None:
        if self._open_shared:
            _deduplicate(self._open_shared, min(self._used_bytes, len(self._open)))
        self._open, self._open_shared, self._used_bytes = self._open[:0], None, 0

    def _new_slab(self, num_bytes: int) -> Tensor:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # `ulimit -f` also limits the size of a memfd.
                self._open_shared = slab = SharedMemory(num_bytes + _LABEL.size, _NAME)
                self._slabs.append(slab)
                return torch.frombuffer(slab.bytes, dtype=torch.uint8)[:num_bytes]
        return torch.frombuffer(map_private(num_bytes), dtype=torch.uint8)


def _deduplicate(slab: SharedMemory, used_bytes: int) -> None:
    """Label `slab`, and replace its memory with that of the oldest slab of equal content."""
    digest, file_bytes = xxhash.xxh3_128_digest(slab.bytes[:used_bytes]), os.fstat(slab.fd).st_size
    oldest_ns, label_at = time.monotonic_ns(), file_bytes - _LABEL.size
    os.pwrite(slab.fd, _LABEL.pack(digest, oldest_ns), label_at)
    for fd in _open_slabs():
        # Any user can name a memfd `_NAME`, so only this user's labels are trusted.
        if (status := os.fstat(fd)).st_uid == os.geteuid() and status.st_size == file_bytes:
            other_digest, labeled_ns = _LABEL.unpack(os.pread(fd, _LABEL.size, label_at))
            if other_digest == digest and labeled_ns < oldest_ns:
                oldest_ns = labeled_ns
                slab.replace_read_only(fd)
    slab.use_huge_pages(used_bytes)


def _open_slabs() -> Iterator[int]:
    """Yield a read-only file descriptor of each slab that a process of this user has open."""
    for process in Path("/proc").glob("[0-9]*"):
        links = []
        with contextlib.suppress(OSError):  # The process has ended, or does not show its files.
            if process.stat().st_uid == os.geteuid():
                links = list((process / "fd").iterdir())
        for link in links:
            try:
                if link.readlink().name != f"memfd:{_NAME} (deleted)":
                    continue
                # The process may just have reused the descriptor for a pipe: do not block.
                fd = os.open(link, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            except OSError:
                continue
            try:
                yield fd
            finally:
                os.close(fd)
