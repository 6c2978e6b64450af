"""Gives each running request a row of its own in tables that stay on the device."""

from kvrelay.engine.scheduler.request import Request


class RequestSlots:
    """A new request takes over the slot that was least recently used."""

    def __init__(self, num_slots: int) -> None:
        # By `Request.serial`, least recently used first. Negative keys hold the unused slots.
        self._slots = {-1 - slot: slot for slot in range(num_slots)}

    def assign(self, requests: list[Request]) -> tuple[list[int], list[int]]:
        """Each request's slot, and the indices of the requests that are new to their slots."""
        if len(requests) > len(self._slots):
            raise RuntimeError(f"{len(requests)} requests cannot share {len(self._slots)} slots")
        serials = [request.serial for request in requests]
        slots = [self._slots.pop(serial, -1) for serial in serials]
        new = [index for index, slot in enumerate(slots) if slot < 0]
        for index in new:
            slots[index] = self._slots.pop(next(iter(self._slots)))
        self._slots.update(zip(serials, slots, strict=True))
        return slots, new
