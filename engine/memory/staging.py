"""A CUDA stream and pinned host buffers, for copying GPU pages while the model runs."""

import contextlib
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

STAGING_BYTES = 8 << 20
_BUFFERS_AT_START = 2


def side_stream(device: torch.device) -> torch.cuda.Stream | None:
    """Make a stream that does not wait for the steps on the default stream. None on a CPU."""
    if device.type != "cuda":
        return None
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def completed_on(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Queue the `with` body's GPU work on `stream`, and wait for it even if the body raises."""
    if stream is None:
        yield
        return
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()


class StagingBuffers:
    """Pinned buffers of STAGING_BYTES each, or of one page if a page is larger.

    A thread borrows one buffer however many pages it moves. No thread waits for another's buffer,
    so a stalled peer holds up no other peer, and there is at most one buffer for each thread.
    """

    def __init__(self, page_bytes: int, device: torch.device) -> None:
        self._shape = max(STAGING_BYTES // page_bytes, 1), page_bytes
        self._pinned = device.type == "cuda"
        self._idle = deque(self._allocate() for _ in range(_BUFFERS_AT_START))

    def batches(self, pages: list[int]) -> Iterator[tuple[list[int], Tensor]]:
        """Yield `pages` in batches that fit one buffer, each with that [page][byte] buffer."""
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = self._allocate()
        try:
            for first in range(0, len(pages), len(buffer)):
                batch = pages[first : first + len(buffer)]
                yield batch, buffer[: len(batch)]
        finally:
            self._idle.append(buffer)

    def _allocate(self) -> Tensor:
        with torch.inference_mode(False):  # Threads outside inference mode write to the buffer.
            return torch.empty(self._shape, dtype=torch.uint8, pin_memory=self._pinned)
