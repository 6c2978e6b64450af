"""The running requests' page tables, kept on the device and updated in place."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.device.copies import upload, upload_int32


class DevicePageTables:
    """A matrix of page numbers on the device, with one row for each running request.

    A request's *slot* is the index of its row. A host copy of each row lets a decode step upload
    only the pages that requests have gained.
    """

    def __init__(self, num_slots: int, max_pages: int, device: torch.device) -> None:
        self._tables = torch.zeros(num_slots, max_pages, dtype=torch.int32, device=device)
        self._max_pages = max_pages
        self._uploaded: list[list[int]] = [[] for _ in range(num_slots)]

    def update(self, tables: Iterable[tuple[int, list[int]]]) -> list[int]:
        """Make each slot's row start with the given pages. Return the pages that were uploaded.

        Rows are compared by content, so a slot may pass to another request without notice. The
        caller must not change a list afterwards: if the same list object is passed again for a
        slot, the row is taken to be unchanged.
        """
        flat_indices: list[int] = []
        changed: list[int] = []
        for slot, pages in tables:
            if pages is (uploaded := self._uploaded[slot]):
                continue
            self._uploaded[slot] = pages
            if pages != uploaded:
                first = len(uploaded) if pages[: len(uploaded)] == uploaded else 0
                new_pages, start = pages[first : self._max_pages], slot * self._max_pages + first
                flat_indices += range(start, start + len(new_pages))
                changed += new_pages
        if changed:
            device = self._tables.device
            at = upload(np.array(flat_indices, np.int64), device)
            self._tables.view(-1).index_copy_(0, at, upload_int32(changed, device))
        return changed

    def gather(self, slots: Tensor, num_pages: int) -> Tensor:
        """Return the slots' rows as int32 [slots][num_pages].

        Past a request's own pages, a row holds stale numbers, which are still valid pages.
        """
        if num_pages > self._max_pages:
            raise RuntimeError("a request has grown beyond the context length")
        return self._tables[:, :num_pages].index_select(0, slots)
