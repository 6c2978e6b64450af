"""Turns the scheduler's batches into the `SchedulerOutput`s that a model runner takes.

The runner keeps its copy of each running request in a *slot*, a small integer that is assigned
here.
"""

from kvrelay.engine.scheduler.batch import Batch
from kvrelay.engine.scheduler.kv_cache_manager import KVCacheManager
from kvrelay.engine.scheduler.outputs import NewRequestData, PageTableData, SchedulerOutput
from kvrelay.engine.scheduler.request import Request


class SchedulerOutputBuilder:
    """Tracks which requests the runner has in which slots, so that a step sends only changes."""

    def __init__(self, kv_cache: KVCacheManager, num_slots: int) -> None:
        self._kv_cache = kv_cache
        self._slots: dict[Request, int] = {}  # The requests that the runner has.
        self._free_slots = list(reversed(range(num_slots)))
        self._finished_slots: list[int] = []  # Freed since the last output.

    def free_slot(self, request: Request) -> None:
        """Frees the slot of a request that has ended or been retracted, if it has one."""
        if (slot := self._slots.pop(request, None)) is not None:
            self._free_slots.append(slot)
            self._finished_slots.append(slot)

    def pop_finished_slots(self) -> list[int]:
        """The slots that have been freed since the runner was last told."""
        slots, self._finished_slots = self._finished_slots, []
        return slots

    def build(self, batch: Batch) -> SchedulerOutput:
        """Describes `batch` to the runner, which must be given every such output, in order."""
        slots, requests = self._slots, [scheduled.request for scheduled in batch]
        new = [request for request in requests if request not in slots]
        for request in new:
            slots[request] = self._free_slots.pop()
        changed = self._kv_cache.pop_changed_tables(requests).union(new)
        return SchedulerOutput(
            self.pop_finished_slots(),
            [_new_request_data(request, slots[request]) for request in new],
            {slots[request]: _copy_page_table(request) for request in changed},
            slots=[slots[request] for request in requests],
            request_ids=[request.id for request in requests],
            modes=[scheduled.mode for scheduled in batch],
            starts=[scheduled.start for scheduled in batch],
            stops=[scheduled.stop for scheduled in batch],
            hisparse_pages={
                slots[scheduled.request]: scheduled.hisparse_pages
                for scheduled in batch
                if scheduled.hisparse_pages
            },
            num_prompt_logprobs={
                slots[scheduled.request]: scheduled.request.num_prompt_logprobs
                for scheduled in batch
                if scheduled.needs_prompt_logprobs
            },
            drafts={slots[request]: request.draft for request in requests if request.draft},
        )


def _new_request_data(request: Request, slot: int) -> NewRequestData:
    return NewRequestData(
        slot,
        request.id,
        request.tokens.copy(),
        request.num_prompt_tokens,
        request.sampling_params,
        request.matcher,
    )


def _copy_page_table(request: Request) -> PageTableData:
    aux_groups = {name: pages.copy() for name, pages in request.table.aux_groups.items()}
    return PageTableData(request.table.pages.copy(), aux_groups)
