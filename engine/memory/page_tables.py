"""The running requests' page tables, kept on the device and updated in place."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.device.copies import upload, upload_int32


class DevicePageTables:
    """One row for each request slot. A decode step sends only the pages that requests gained."""

    def __init__(self, num_slots: int, max_pages: int, device: torch.device) -> None:
        self._tables = torch.zeros(num_slots, max_pages, dtype=torch.int32, device=device)
        self._max_pages = max_pages
        self._sent: list[list[int]] = [[] for _ in range(num_slots)]

    def update(self, tables: Iterable[tuple[int, list[int]]]) -> list[int]:
        """Makes each given slot's row start with the given pages. Returns the pages that it sent.

        Rows are compared by content, so a slot may pass to another request without notice.
        """
        places: list[int] = []
        changed: list[int] = []
        for slot, pages in tables:
            if pages != (sent := self._sent[slot]):
                pages = self._sent[slot] = pages[: self._max_pages]
                first = len(sent) if pages[: len(sent)] == sent else 0
                places += range(slot * self._max_pages + first, slot * self._max_pages + len(pages))
                changed += pages[first:]
        if changed:
            device = self._tables.device
            at = upload(np.array(places, np.int64), device)
            self._tables.view(-1).index_copy_(0, at, upload_int32(changed, device))
        return changed

    def gather(self, slots: Tensor, num_pages: int) -> Tensor:
        """int32 [slots][num_pages]. Past a request's own pages, a row holds other valid pages."""
        if num_pages > self._max_pages:
            raise RuntimeError("a request has grown beyond the context length")
        return self._tables[:, :num_pages].index_select(0, slots)
