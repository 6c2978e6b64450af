"""The plain data that the scheduler and a model runner exchange at each step.

The runner keeps its own copy of each running request, in a *slot*: a number below
--max-running-requests that the scheduler assigns. So a step says little about a request that has
not changed. A retracted (preempted) request counts as finished, and is new again when it resumes.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.engine.sampling.params import GrammarMask, Logprob, SamplingParams
from kvrelay.engine.scheduler.batch import ForwardMode
from kvrelay.engine.step import HotBuffer, StagingPages


class NewRequestData(NamedTuple):
    """What the runner must know of a request that it has not run before."""

    slot: int
    request_id: str
    tokens: list[int]  # A copy of the prompt and earlier outputs. The runner adds what it samples.
    num_prompt_tokens: int
    sampling_params: SamplingParams | None  # None on a prefill worker.
    # The scheduler's live object, not a copy. With --overlap-schedule, the mask for a step is
    # computed after the step was launched, so the sampler reads it when it samples.
    grammar_mask: GrammarMask | None


class PageTableData(NamedTuple):
    """A copy of a request's page table. Nobody changes it: a later copy replaces it."""

    pages: list[int]
    aux_groups: dict[str, list[int]]  # For sliding-window and recurrent layers, by cache group.


@dataclass(slots=True)
class SchedulerOutput:
    """One step for the runner: what changed since the last step, and which tokens to compute.

    The runner applies the changes in the order of the fields, since a new request may take the slot
    of a finished one.
    """

    finished_slots: list[int]
    new_requests: list[NewRequestData]
    # By slot: the tables of new requests, and the tables that have changed.
    page_tables: dict[int, PageTableData]

    # These lists have an item for each request in the step, decoding requests before prefills.
    # The step computes the request's tokens from position `start` up to `stop`.
    slots: list[int]
    request_ids: list[str]  # For logs and injected faults. Ids need not be unique.
    modes: list[ForwardMode]
    starts: list[int]
    stops: list[int]

    hisparse_pages: dict[int, StagingPages | HotBuffer]  # By slot. Empty without HiSparse.
    # By slot, for prefills whose prompt needs logprobs: how many of them the scheduler has already.
    num_prompt_logprobs: dict[int, int]
    # By slot, for requests in the VERIFY mode: the draft tokens, which are the last before `stop`.
    drafts: dict[int, list[int]] = field(default_factory=dict)


@dataclass(slots=True)
class ModelRunnerOutput:
    """The results of one step. The scheduler ignores those of requests that have finished since."""

    # For each request of the step, in order: its new tokens, or none if its mode does not sample.
    # In the VERIFY mode, all but the last of them are accepted draft tokens.
    sampled_token_ids: list[list[int]]
    # These hold only the requests that asked for logprobs, by their index in the step.
    logprobs: dict[int, list[Logprob]] = field(default_factory=dict)  # One for each new token.
    # The logprobs of the prompt tokens that follow those which the scheduler already has.
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
