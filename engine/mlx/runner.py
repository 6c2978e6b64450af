"""The `ModelRunner` for MLX.

MLX's arrays are lazy. `launch` builds a step's computation and starts it with `mx.async_eval`, and
`collect` waits for the result. The *overlapped loop* (--overlap-schedule) launches a step before it
collects the previous one. If all requests of the previous step need only an argmax, the steps
are *chained*: the new step's input is that argmax, which may not have been computed yet.
Any other step's logits go to the CPU's sampler, and the next launch waits for those tokens.

A *span* is one request's tokens in a step, and a *row* is one of those tokens. Only the scheduler's
`ForwardMode` says what a span is: a span of one row may be a prefill, a continuation or a decode.
"""

from collections import deque
from dataclasses import dataclass, field, replace
from itertools import accumulate

import mlx.core as mx
import numpy as np
import torch
from torch import Tensor

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.watchdog import Watchdog
from kvrelay.engine.mlx.arrays import HostCopy
from kvrelay.engine.mlx.attention import LayerCache, StepAttention
from kvrelay.engine.mlx.kv_copies import KVCopies, NewKV
from kvrelay.engine.mlx.model import MlxModel
from kvrelay.engine.runner.request_states import RequestState, RequestStates, describe_step
from kvrelay.engine.sampling.base import Sampler
from kvrelay.engine.sampling.logprobs import prompt_logprobs
from kvrelay.engine.sampling.params import NO_TOKEN, Logprob, SamplingParams, SamplingState
from kvrelay.engine.scheduler.batch import ForwardMode
from kvrelay.engine.scheduler.outputs import ModelRunnerOutput, SchedulerOutput
from kvrelay.engine.step import Step

# Operations per second that MLX reaches even when it is slow, on a GPU and in its build for CPUs.
# The watchdog treats a step that is slower than this as a hang.
_SLOWEST_GPU_FLOPS, _SLOWEST_CPU_FLOPS = 5e10, 1e8


@dataclass
class _LaunchedStep:
    """A step that has not been collected."""

    step: Step
    requests: list[RequestState]  # One for each span.
    # By slot, for requests that want prompt logprobs: how many the scheduler has already.
    num_prompt_logprobs: dict[int, int]
    hidden: mx.array  # [rows][hidden_size]. It is computed only if logits need it.
    new_kv: list[NewKV]  # Emptied when the KV has been saved to the pools.
    worst_case_s: float
    sampling: list[int]  # The indices of the spans that sample.
    # A step that samples has one of these two, with a row for each item of `sampling`.
    argmax: mx.array | None = None
    logits: HostCopy | None = None
    # Set by `_sample`, and keyed by the index of the span.
    tokens: dict[int, int] | None = None
    logprobs: dict[int, list[Logprob]] = field(default_factory=dict)


class MlxRunner:
    """Runs steps on MLX. One thread must make all the calls, since it owns the pending steps."""

    def __init__(
        self,
        config: ModelConfig,
        model: MlxModel,
        layers: list[LayerCache],
        sampler: Sampler,
        watchdog: Watchdog,
    ) -> None:
        self._config, self._model, self._layers = config, model, layers
        self._sampler, self._watchdog = sampler, watchdog
        self._copies = KVCopies({layer.pool.group.name: layer.pool for layer in layers})
        self._requests = RequestStates()
        self._launched: deque[_LaunchedStep] = deque()
        is_on_gpu = mx.default_device().type == mx.DeviceType.gpu
        self._slowest_flops = _SLOWEST_GPU_FLOPS if is_on_gpu else _SLOWEST_CPU_FLOPS

    def launch(self, scheduled: SchedulerOutput) -> None:
        self._copies.release(scheduled.finished_slots)
        requests = self._requests.update(scheduled)
        step = describe_step(scheduled, requests)
        worst_case_s = self._worst_case_s(step)
        self._heartbeat(worst_case_s)
        hidden, new_kv = self._forward(step, self._input_ids(step, scheduled.modes, requests))
        sampling = [index for index, span in enumerate(step) if span.samples]
        launched = _LaunchedStep(
            step, requests, scheduled.num_prompt_logprobs, hidden, new_kv, worst_case_s, sampling
        )
        if sampling:
            self._start_logits(launched)
        self._launched.append(launched)

    def collect(self) -> ModelRunnerOutput:
        self._heartbeat()
        oldest = self._launched.popleft()
        _save(oldest.new_kv)
        of_prompts = self._prompt_logprobs(oldest) if oldest.num_prompt_logprobs else {}
        token_ids: list[list[int]] = [[]] * len(oldest.step)
        for index, token in self._sample(oldest).items():
            token_ids[index] = [token]
            if token != NO_TOKEN:
                oldest.requests[index].tokens.append(token)
        return ModelRunnerOutput(token_ids, oldest.logprobs, of_prompts)

    def release(self, slots: list[int]) -> None:
        self._copies.release(slots)
        self._requests.release(slots)

    def synchronize(self) -> None:
        """Saves the launched steps' KV now, so that none of them writes to a page later."""
        if self._launched:
            self._heartbeat()
            self._save_launched()

    def _save_launched(self) -> None:
        for launched in self._launched:
            _save(launched.new_kv)

    def _input_ids(
        self, step: Step, modes: list[ForwardMode], requests: list[RequestState]
    ) -> mx.array:
        """Returns the step's input tokens, as int32 [rows].

        A decode span's input may come from the step that is in flight. If that step samples
        `NO_TOKEN`, the request ends, so its row may take any valid token and gets token 0.
        """
        in_flight, row_in_flight = self._tokens_in_flight()
        known: list[int] = []
        sources: list[int] = []  # For each row, its index in `in_flight` followed by `known`.
        for span, mode, request in zip(step, modes, requests, strict=True):
            if mode is ForwardMode.DECODE and request in row_in_flight:
                sources.append(row_in_flight[request])
            else:
                first = in_flight.size + len(known)
                sources += range(first, first + span.num_rows)
                known += request.tokens[span.start : span.stop]
        candidates = mx.concatenate([mx.maximum(in_flight, 0), mx.array(known, mx.int32)])
        return candidates[mx.array(sources)]

    def _tokens_in_flight(self) -> tuple[mx.array, dict[RequestState, int]]:
        """The tokens of the step that has not been collected, and each request's index in them."""
        if not self._launched:
            return mx.array([], mx.int32), {}
        last = self._launched[-1]
        if last.argmax is not None:
            tokens, indices = last.argmax, last.sampling
        else:
            sampled = self._sample(last)
            tokens, indices = mx.array(list(sampled.values()), mx.int32), list(sampled)
        return tokens, {last.requests[index]: row for row, index in enumerate(indices)}

    def _forward(self, step: Step, input_ids: mx.array) -> tuple[mx.array, list[NewKV]]:
        """Starts the layers. Returns the last layer's output, and the KV yet to be saved."""
        hidden: list[mx.array] = []
        new_kv: list[NewKV] = []
        row = 0
        for part in self._copies.split(step):
            if not self._copies.has_room_for(part):  # `prepare` will drop the other copies.
                self._save_launched()
                _save(new_kv)
                mx.eval(hidden)  # A pending output would keep the dropped copies in memory.
            positions = mx.array([at for span in part for at in range(span.start, span.stop)])
            attention = StepAttention(self._layers, self._copies.prepare(part, step), part)
            own_ids = input_ids[row : row + positions.size]
            hidden.append(self._model.forward(own_ids, positions, attention))
            new_kv += attention.new_kv()
            mx.async_eval([kv.rows.pending for kv in new_kv])
            if not any(span.samples for span in part):  # No logits will evaluate the copies.
                mx.async_eval(attention.copy_arrays())
            row += positions.size
        return mx.concatenate(hidden), new_kv

    def _start_logits(self, launched: _LaunchedStep) -> None:
        stop_rows = list(accumulate(span.num_rows for span in launched.step))
        rows = mx.array([stop_rows[index] - 1 for index in launched.sampling])
        logits = self._model.logits(launched.hidden[rows])
        states = (launched.requests[index].sampling_state for index in launched.sampling)
        if all(state and _is_plainly_greedy(state) for state in states):
            is_finite = mx.isfinite(logits.max(axis=-1))  # The maximum is NaN if any logit is.
            launched.argmax = mx.where(is_finite, logits.argmax(axis=-1).astype(mx.int32), NO_TOKEN)
            mx.async_eval(launched.argmax)
        else:
            launched.logits = HostCopy(logits)
            mx.async_eval(launched.logits.pending)

    def _sample(self, launched: _LaunchedStep) -> dict[int, int]:
        """Waits for the step's tokens. Returns them by span, without those of finished requests."""
        if launched.tokens is not None:
            return launched.tokens
        # A request that has finished since the step was launched has lost its `sampling_state`.
        states = {
            row: state
            for row, index in enumerate(launched.sampling)
            if (state := launched.requests[index].sampling_state)
        }
        rows, indices = list(states), [launched.sampling[row] for row in states]
        tokens: list[int] = []
        if launched.argmax is not None:
            best = np.array(launched.argmax).tolist()
            tokens = [best[row] for row in rows]
        elif launched.logits and states:
            sampled = self._sampler.sample(launched.logits.read()[rows], list(states.values()))
            tokens, logprobs = sampled.read()
            launched.logprobs = {indices[row]: [logprob] for row, logprob in logprobs.items()}
        launched.tokens = dict(zip(indices, tokens, strict=True))
        return launched.tokens

    def _prompt_logprobs(self, launched: _LaunchedStep) -> dict[int, list[Logprob]]:
        def logits_of(rows: Tensor) -> Tensor:
            return HostCopy(self._model.logits(launched.hidden[mx.array(rows.numpy())])).read()

        found, row = {}, 0
        for index, (span, request) in enumerate(zip(launched.step, launched.requests, strict=True)):
            if span.needs_prompt_logprobs and (state := request.sampling_state):
                first = max(span.start, launched.num_prompt_logprobs[span.slot])
                rows = torch.arange(row, row + span.num_rows)[first - span.start :]
                found[index] = prompt_logprobs(logits_of, rows, state, first)
            row += span.num_rows
        return found

    def _heartbeat(self, more_s: float = 0) -> None:
        """Gives the watchdog time for the launched steps, and `more_s` seconds on top."""
        queued_s = sum(launched.worst_case_s for launched in self._launched)
        self._watchdog.heartbeat(next_within_s=queued_s + more_s)

    def _worst_case_s(self, step: Step) -> float:
        """The seconds that the step takes on a slow device, from an estimate of its operations."""
        config, flops = self._config, 0
        width = config.num_heads * config.head_dim
        layer_weights = config.hidden_size * (4 * width + 3 * config.intermediate_size)
        for span in step:
            flops += span.num_rows * config.num_layers * (2 * layer_weights + 4 * width * span.stop)
            num_logit_rows = span.num_rows if span.needs_prompt_logprobs else span.samples
            flops += num_logit_rows * 2 * config.hidden_size * config.vocab_size
        return flops / self._slowest_flops


def _save(new_kv: list[NewKV]) -> None:
    """Writes the KV into the pools, and empties the list."""
    while new_kv:
        new_kv.pop(0).save()


def _is_plainly_greedy(state: SamplingState) -> bool:
    """Whether the request needs only the largest logit: no penalty, bias, grammar or logprobs."""
    params = state.params
    without_harmless = replace(
        params,
        seed=0,
        choice_index=0,
        stop_token_ids=frozenset(),
        top_k=0,
        top_p=1.0,
        min_p=0.0,
        prompt_logprobs=None,
    )
    return state.grammar_mask is None and without_harmless == SamplingParams(params.max_new_tokens)
