"""A model runner's own copy of the running requests. This module does not import torch.

The scheduler gives each running request a *slot*, a small integer by which later steps name it.
"""

from dataclasses import dataclass, field

from kvrelay.engine.sampling.params import SamplingState
from kvrelay.engine.scheduler.batch import SAMPLING_MODES
from kvrelay.engine.scheduler.outputs import NewRequestData, SchedulerOutput
from kvrelay.engine.step import HotBuffer, RequestSpan, Step


@dataclass(eq=False, repr=False, slots=True)
class RequestState:
    """What a runner knows of the request in one slot."""

    tokens: list[int]  # The prompt, then the outputs, which the runner appends as it samples them.
    # The sampler's view of the request, which holds the same `tokens` list. None on a prefill
    # worker, and once the request has finished: the steps that are still in flight then sample
    # nothing for it.
    sampling_state: SamplingState | None
    pages: list[int] = field(default_factory=list)  # The page table for full attention.
    # The page tables for sliding-window and recurrent layers, by cache group.
    aux_groups: dict[str, list[int]] = field(default_factory=dict)


class RequestStates:
    """The requests in a runner's slots, kept up to date from each `SchedulerOutput`."""

    def __init__(self) -> None:
        self._by_slot: dict[int, RequestState] = {}

    def update(self, scheduled: SchedulerOutput) -> list[RequestState]:
        """Applies a step's changes. Returns the step's requests, in order.

        Keep the result until the step is collected: by then a slot may have another request.
        """
        by_slot = self._by_slot
        if scheduled.finished_slots:
            self.release(scheduled.finished_slots)
        for new in scheduled.new_requests:
            by_slot[new.slot] = RequestState(new.tokens, _sampling_state(new))
        for slot, table in scheduled.page_tables.items():
            by_slot[slot].pages, by_slot[slot].aux_groups = table
        return [by_slot[slot] for slot in scheduled.slots]

    def release(self, slots: list[int]) -> None:
        """Forgets the requests in `slots`, which have finished."""
        for slot in slots:
            state = self._by_slot.pop(slot)
            if state.sampling_state:
                # A sampler may hold on to its last batch, so empty the fields that can be large.
                state.sampling_state.tokens.clear()
                state.sampling_state.grammar_mask = None
                state.sampling_state = None


def describe_step(scheduled: SchedulerOutput, requests: list[RequestState]) -> Step:
    """The step in the form that every rank runs. `requests` is what `update` returned for it."""
    columns = scheduled.request_ids, scheduled.starts, scheduled.stops, scheduled.modes
    step = [
        RequestSpan(id_, start, stop, state.pages, mode in SAMPLING_MODES, state.aux_groups, slot)
        for id_, start, stop, mode, slot, state in zip(
            *columns, scheduled.slots, requests, strict=True
        )
    ]
    if scheduled.drafts:
        for span in step:
            span.num_draft_tokens = len(scheduled.drafts.get(span.slot, ()))
    if scheduled.hisparse_pages or scheduled.num_prompt_logprobs:
        for span in step:
            span.needs_prompt_logprobs = span.slot in scheduled.num_prompt_logprobs
            if isinstance(pages := scheduled.hisparse_pages.get(span.slot), HotBuffer):
                span.hot_buffer = pages
            else:
                span.staging = pages
    return step


def _sampling_state(new: NewRequestData) -> SamplingState | None:
    if new.sampling_params is None:
        return None
    return SamplingState(
        new.slot, new.tokens, new.num_prompt_tokens, new.sampling_params, new.grammar_mask
    )
