"""The scheduler's half of HiSparse: which request holds which pages of the device pool.

HiSparse keeps all KV in host memory. A decoding request has a *hot buffer* on the device: *slots*
for the KV that it recently attended to, and *summaries* of all its tokens, from which the next ones
are selected. *Admission* is the point at which a request's prefill is done and it may decode.
*Headroom* is room for the next few tokens that a request will generate.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace
from itertools import count

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.layout import pages_for
from kvrelay.common.model.hisparse import HiSparseConfig
from kvrelay.engine.scheduler.batch import ForwardMode
from kvrelay.engine.scheduler.request import Request
from kvrelay.engine.scheduler.residency import Residency
from kvrelay.engine.step import HiSparsePages, HotBuffer, StagingPages


class HiSparseCoordinator(Residency):
    """Allocates the device pool of a HiSparse worker, on its first rank. It touches no tensor.

    While a request prefills, its device pages are `StagingPages`, with room for the whole prompt.
    At admission they shrink to a `HotBuffer`, which then grows slowly with the request.
    `Residency` documents the methods.
    """

    cache_is_on_host = True

    def __init__(self, sparsity: HiSparseConfig, num_pages: int, max_running: int) -> None:
        self.sparsity = sparsity
        self.allocator = PageAllocator(num_pages)
        self.is_lossy = sparsity.is_lossy
        # Find the longest request whose device pages fit. The search ends at the length whose
        # summaries alone would fill the pool.
        lengths = range(num_pages * sparsity.summaries_per_page + 1)
        self.max_tokens = bisect_right(lengths, num_pages, key=sparsity.device_pages) - 1
        self._pages: dict[Request, list[int]] = {}  # All the device pages of each request.
        self._buffers: dict[Request, HotBuffer] = {}
        self._staged: set[Request] = set()  # Requests whose staging pages hold their prefix.
        self._free_rows = list(reversed(range(max_running)))  # Unused rows of the `HotSlotTable`.
        self._serials = count(1)  # Gives each new hot buffer a number of its own.

    def prefill_fits_device(self, request: Request) -> bool:
        return self._staging_pages(request) <= self.allocator.num_pages

    def device_has_room_for(self, requests: Iterable[Request]) -> bool:
        needs = (
            max(0 if r.remote_prefill else self._staging_pages(r), self._pages_with_headroom(r))
            for r in requests
        )
        return sum(needs) <= self._spare_pages()

    def reserve(self, request: Request, *, prefills_here: bool) -> bool:
        staging = self._staging_pages(request) if prefills_here else 0
        if max(staging, self._pages_with_headroom(request)) > self._spare_pages():
            return False
        needed = max(staging, self.sparsity.device_pages(len(request.tokens)))
        self._pages[request] = self.allocator.allocate(needed)
        return True

    def admit_request_direct(self, request: Request) -> None:
        """Gives the request an empty hot buffer. Selected tokens fill it from the host."""
        if request in self._buffers:
            raise RuntimeError(f"request {request.id} was admitted to HiSparse twice")
        pages, num_tokens = self._pages[request], len(request.tokens)
        slots, needed = self.sparsity.slot_pages(num_tokens), self.sparsity.device_pages(num_tokens)
        self.allocator.free(pages[needed:])  # Only the prefill needed these.
        del pages[needed:]
        self._staged.discard(request)
        row, serial = self._free_rows.pop(), next(self._serials)
        self._buffers[request] = HotBuffer(row, serial, pages[:slots], pages[slots:])

    def grow(self, request: Request) -> bool:
        buffer, num_tokens = self._buffer_of(request), len(request.tokens)
        missing = self.sparsity.device_pages(num_tokens) - len(self._pages[request])
        if missing > self.allocator.num_free:
            return False
        if new := self.allocator.allocate(missing):
            self._pages[request] += new
            num_slot_pages = self.sparsity.slot_pages(num_tokens) - len(buffer.slots)
            slots = buffer.slots + new[:num_slot_pages]
            summaries = buffer.summaries + new[num_slot_pages:]
            self._buffers[request] = replace(buffer, slots=slots, summaries=summaries)
        return True

    def replay_stop(self, start: int) -> int:
        """The position at which a step that recomputes earlier outputs from `start` must stop.

        Past this position, a token could select pages that the same step has yet to fill.
        """
        size = self.sparsity.page_size
        return (start // size + self.sparsity.newest_pages) * size

    def pages_for_step(self, request: Request, mode: ForwardMode) -> HiSparsePages:
        if mode is not ForwardMode.PREFILL:
            return self._buffer_of(request)
        is_new = request not in self._staged
        self._staged.add(request)
        return StagingPages(list(self._pages[request]), is_new)

    def release(self, request: Request) -> None:
        self.allocator.free(self._pages.pop(request, []))
        self._staged.discard(request)
        if buffer := self._buffers.pop(request, None):
            self._free_rows.append(buffer.row)

    def num_pages_of(self, request: Request) -> int:
        return len(self._pages.get(request, ()))

    def _buffer_of(self, request: Request) -> HotBuffer:
        if request not in self._buffers:
            raise RuntimeError(f"request {request.id} was not admitted to HiSparse")
        return self._buffers[request]

    def _staging_pages(self, request: Request) -> int:
        return pages_for(request.prefill_length, self.sparsity.page_size)

    def _pages_with_headroom(self, request: Request) -> int:
        return self.sparsity.device_pages(request.num_tokens_with_headroom)

    def _spare_pages(self) -> int:
        """The free pages, less the headroom that is kept for the requests on the device."""
        wanted = (self._pages_with_headroom(r) - len(own) for r, own in self._pages.items())
        return self.allocator.num_free - sum(max(pages, 0) for pages in wanted)
