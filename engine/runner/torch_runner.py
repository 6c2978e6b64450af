"""The `ModelRunner` for torch, which runs on a worker's first rank.

On a GPU, `launch` only queues kernels, and the host waits for the tokens in `collect`. The
*overlapped loop* (--overlap-schedule) launches a step before it collects the previous one, which
gives the GPU this order of work:

    layers of step 1 | sampling of step 1 | layers of step 2 | sampling of step 2 | ...

Step 2 takes its input tokens from step 1's sampler on the device. While step 2's layers run, the
host receives step 1's tokens and advances the grammars, in time to queue step 2's sampling.

A step has a *span* for each request, and a *row* for each token that it computes.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvrelay.common.model.config import ModelConfig
from kvrelay.engine.device.copies import (
    make_queue_waiter,
    upload,
    upload_int32,
    wait_for_queued_work,
)
from kvrelay.engine.layers.embedding import EmbeddingAndHead
from kvrelay.engine.runner.request_states import RequestState, RequestStates, describe_step
from kvrelay.engine.runner.stage import PipelineStage
from kvrelay.engine.runner.verification import sample_and_verify
from kvrelay.engine.sampling.base import SampledTokens, Sampler
from kvrelay.engine.sampling.logprobs import prompt_logprobs
from kvrelay.engine.sampling.params import NO_TOKEN, Logprob
from kvrelay.engine.scheduler.outputs import ModelRunnerOutput, SchedulerOutput
from kvrelay.engine.step import Step


class FollowerRanks(Protocol):
    """The worker's other ranks, as the runner on the first rank sees them."""

    def announce(self, step: Step) -> None:
        """Sends the step to every other rank, each of which then runs it."""

    def pop_result(self) -> bytes | None:
        """The oldest step's hidden states from the last pipeline stage, or None until they come."""


@dataclass
class _LaunchedStep:
    """A step that has not been collected."""

    step: Step
    requests: list[RequestState]  # One for each span.
    # By slot, for requests that want prompt logprobs: how many the scheduler has already.
    num_prompt_logprobs: dict[int, int]
    hidden: Tensor | None  # The rows that need logits. None until another rank has sent them.
    drafts: dict[int, list[int]]  # By slot.
    # The rest is set when the step's sampling is queued.
    wait_for_sampling: Callable[[], None] | None = None
    sampled: SampledTokens | None = None
    # For each row of `sampled`, the index of its span in `step`.
    sampled_indices: list[int] = field(default_factory=list)
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)


class TorchRunner:
    """Embeds a step's tokens, runs the layers on every rank, and samples from the last layer."""

    def __init__(
        self,
        config: ModelConfig,
        embedding_and_head: EmbeddingAndHead,
        sampler: Sampler,
        stage: PipelineStage,
        followers: FollowerRanks | None,
    ) -> None:
        # A multiply and an add for each weight of the LM head.
        self._lm_head_flops_per_row = 2 * config.hidden_size * config.vocab_size
        self._embedding_and_head = embedding_and_head
        self._sampler = sampler
        self._stage = stage
        self._followers = followers
        self._requests = RequestStates()
        self._launched: deque[_LaunchedStep] = deque()

    @torch.inference_mode()
    def launch(self, scheduled: SchedulerOutput) -> None:
        stage, requests = self._stage, self._requests.update(scheduled)
        # Under pipeline parallelism the hidden states come from another rank, so `collect` queues
        # the sampling instead.
        if self._launched and stage.has_final_hidden_states:
            self._queue_sampling(self._launched[-1])
        step = describe_step(scheduled, requests)
        if self._followers:
            self._followers.announce(step)
        embedded = self._embedding_and_head.embed(self._input_ids(step, requests, scheduled.drafts))
        hidden = stage.launch(step, embedded)
        self._launched.append(
            _LaunchedStep(
                step,
                requests,
                scheduled.num_prompt_logprobs,
                hidden if stage.has_final_hidden_states else None,
                scheduled.drafts,
            )
        )

    @torch.inference_mode()
    def collect(self) -> ModelRunnerOutput | None:
        oldest = self._launched[0]
        if oldest.hidden is None:
            assert self._followers
            if (data := self._followers.pop_result()) is None:
                return None
            oldest.hidden = self._stage.unpack(data)
        if oldest.drafts:
            return self._verify(self._launched.popleft())
        wait_for_sampling = self._queue_sampling(oldest)
        wait_for_sampling()
        self._launched.popleft()
        tokens, logprobs = oldest.sampled.read() if oldest.sampled else ([], {})
        requests, indices = oldest.requests, oldest.sampled_indices
        token_ids: list[list[int]] = [[]] * len(requests)
        for index, token in zip(indices, tokens, strict=True):
            token_ids[index] = [token]
            if token != NO_TOKEN:
                requests[index].tokens.append(token)
        by_index = {indices[row]: [logprob] for row, logprob in logprobs.items()}
        return ModelRunnerOutput(token_ids, by_index, oldest.prompt_logprobs)

    def release(self, slots: list[int]) -> None:
        self._requests.release(slots)

    def replace_sampler(self, sampler: Sampler) -> None:
        """Only while no request samples."""
        self._sampler = sampler

    def synchronize(self) -> None:
        """Waits until no launched step can still read or write a page."""
        if self._launched:
            self._stage.watchdog.heartbeat(next_within_s=self._stage.queued_work_worst_case_s())
            wait_for_queued_work(self._stage.device)

    def _verify(self, launched: _LaunchedStep) -> ModelRunnerOutput:
        """Samples a step that has drafts. No other step is in flight, so no request has ended."""
        hidden = self._rows_to_sample(launched)
        states, drafts = [], []
        for span, request in zip(launched.step, launched.requests, strict=True):
            if span.samples:  # These spans come first, so `states` and the step share indices.
                assert request.sampling_state
                states.append(request.sampling_state)
                drafts.append(launched.drafts.get(span.slot, []))
        logits = self._embedding_and_head.logits(hidden)
        token_ids, logprobs = sample_and_verify(self._sampler, logits, states, drafts)
        token_ids += [[]] * (len(launched.step) - len(states))
        return ModelRunnerOutput(token_ids, logprobs, launched.prompt_logprobs)

    def _input_ids(
        self, step: Step, requests: list[RequestState], drafts: dict[int, list[int]]
    ) -> Tensor:
        """Returns the step's input tokens, as int32 [rows].

        Tokens that the previous step is still sampling are filled in on the device. If that step
        samples `NO_TOKEN`, the request ends, so its row may take any valid token and gets token 0.
        """
        last = self._launched[-1] if self._launched else None
        all_sampled = last and len(last.sampled_indices) == len(requests)
        if last and last.sampled and all_sampled and requests == last.requests:
            return last.sampled.tokens.clamp(min=0)  # The usual step of the overlapped loop.
        token_ids: list[int] = []
        # By row: requests whose input token is still being sampled.
        pending: dict[int, RequestState] = {}
        for span, request in zip(step, requests, strict=True):
            if span.stop <= len(request.tokens):
                token_ids += request.tokens[span.start : span.stop]
            elif span.num_draft_tokens:
                token_ids += [request.tokens[span.start], *drafts[span.slot]]
            else:
                pending[len(token_ids)] = request
                token_ids.append(0)
        input_ids = upload_int32(token_ids, self._stage.device)
        if pending:
            assert last is not None
            assert last.sampled is not None
            row_of = {last.requests[index]: row for row, index in enumerate(last.sampled_indices)}
            rows = np.array([list(pending), [row_of[request] for request in pending.values()]])
            targets, sources = upload(rows, input_ids.device)
            sampled = last.sampled.tokens.index_select(0, sources)
            input_ids.index_copy_(0, targets, sampled.clamp_(min=0))
        return input_ids

    def _queue_sampling(self, launched: _LaunchedStep) -> Callable[[], None]:
        """Queues the step's sampling, if not yet queued. Returns a function that waits for it."""
        if launched.wait_for_sampling:
            self._heartbeat_for_sampling(launched)
            return launched.wait_for_sampling
        stage, hidden = self._stage, self._rows_to_sample(launched)  # A row per sampling span.
        indices = [index for index, span in enumerate(launched.step) if span.samples]
        # A request that has finished since the step was launched has lost its `sampling_state`.
        states = [
            r.sampling_state
            for r in map(launched.requests.__getitem__, indices)
            if r.sampling_state
        ]
        if len(states) < len(indices):  # Drop the finished requests' rows.
            rows = [
                row for row, index in enumerate(indices) if launched.requests[index].sampling_state
            ]
            indices = [indices[row] for row in rows]
            hidden = hidden.index_select(0, upload_int32(rows, stage.device)) if rows else hidden
        if states:
            launched.sampled_indices = indices
            launched.sampled = self._sampler.sample(self._embedding_and_head.logits(hidden), states)
        launched.wait_for_sampling = make_queue_waiter(stage.device)
        return launched.wait_for_sampling

    def _heartbeat_for_sampling(self, launched: _LaunchedStep) -> None:
        assert launched.hidden is not None
        stage, flops = self._stage, len(launched.hidden) * self._lm_head_flops_per_row
        stage.watchdog.heartbeat(
            next_within_s=stage.worst_case_s(flops) + stage.queued_work_worst_case_s()
        )

    def _rows_to_sample(self, launched: _LaunchedStep) -> Tensor:
        """The hidden states of the spans that sample. Also computes any prompt logprobs."""
        assert launched.hidden is not None
        self._heartbeat_for_sampling(launched)
        if launched.num_prompt_logprobs:
            return self._take_prompt_logprobs(launched, launched.hidden)
        return launched.hidden

    def _take_prompt_logprobs(self, launched: _LaunchedStep, hidden: Tensor) -> Tensor:
        """Computes the step's prompt logprobs. Returns the other rows of `hidden`, which sample.

        `hidden` has the rows of the spans that sample, and then every row of the prefills whose
        prompts need logprobs.
        """
        row = num_sampling = sum(span.samples + span.num_draft_tokens for span in launched.step)
        for index, span in enumerate(launched.step):
            if not span.needs_prompt_logprobs:
                continue
            # A request with no `sampling_state` has finished, and needs no more logprobs.
            if state := launched.requests[index].sampling_state:
                first = max(span.start, launched.num_prompt_logprobs[span.slot])
                rows = hidden[row + first - span.start : row + span.num_rows]
                logits_of = self._embedding_and_head.logits
                launched.prompt_logprobs[index] = prompt_logprobs(logits_of, rows, state, first)
            row += span.num_rows
        return hidden[:num_sampling]
