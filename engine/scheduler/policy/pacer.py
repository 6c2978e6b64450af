"""Sizes a worker's steps, so that the gap between two tokens of a stream stays within its target.

A *stream* is a request that is generating. Each step computes one token of every stream, so a
stream's gap is the time of a step. The streams come first, and *chunks* of prompts fill the rest.
"""

import math
from collections import deque
from dataclasses import dataclass

from kvrelay.common.config.settings import LatencyTargets
from kvrelay.common.pacing import WorkerPacing
from kvrelay.common.step_costs import StepCosts
from kvrelay.engine.scheduler.policy.cost_estimator import CostEstimator, StepSize

# Without --itl-target, the gap target is this many steps at batch size 1, and at least the floor.
_DEFAULT_ITL_STEPS, _DEFAULT_ITL_FLOOR_S = 8, 0.1
# Without --ttft-target, the target is this many times the compute of a prompt of 2,048 tokens, and
# at least the floor.
_DEFAULT_TTFT_PROMPTS, _DEFAULT_TTFT_FLOOR_S = 4, 5.0
# An *overrun* is the time by which a step took longer than predicted. Steps are planned to end a
# margin before the gap target. The margin is the largest recent overrun, plus a share of the target
# for a token's way to the client, and is clamped to the first two of these shares of the target.
_MIN_MARGIN, _MAX_MARGIN, _DELIVERY_MARGIN = 0.25, 0.5, 0.2
# One long step spoils every running stream, so the history spans the lives of several streams.
_NUM_OVERRUNS = 512
# With --itl-target, a request starts only if a step of the streams alone would then take at most
# this share of the target. A request that will miss its TTFT target gets the lower share, which
# leaves room for requests that can still meet both targets.
_STREAMS_SHARE, _LATE_STREAMS_SHARE = 0.6, 0.5
# Chunks may always add this share of the streams' time to a step, so that prompts never stall. The
# higher share favors throughput. It applies without --itl-target, or if even one stream misses it.
_MIN_CHUNK_SHARE, _MIN_CHUNK_SHARE_RELAXED = 0.1, 1.0
_UNMEASURED_CHUNK_TOKENS = 16  # The chunk size in a step with streams, until a chunk is timed.


@dataclass(slots=True)
class ChunkBudget:
    """The prompt tokens and the time that are left in the step that is being planned."""

    costs: StepCosts
    num_tokens: int
    time_s: float = math.inf
    is_unspent: bool = True

    def max_stop(self, start: int) -> int:
        """Where a chunk from position `start` must stop. A step's first chunk is never empty."""
        num_tokens: float = self.num_tokens
        if self.time_s < math.inf:
            num_tokens = min(num_tokens, self.costs.prefill_tokens_within(start, self.time_s))
        return start + max(int(num_tokens), self.is_unspent)

    def spend(self, start: int, stop: int) -> None:
        self.num_tokens -= stop - start
        self.time_s -= self.costs.prefill_s(start, stop)
        self.is_unspent = False


class Pacer:
    """Gives each step its `ChunkBudget`, and says when the worker has as many streams as it may."""

    def __init__(
        self,
        chunk_size: int,
        *,
        chunk_size_is_fixed: bool = True,
        targets: LatencyTargets | None = None,
        num_stages: int = 1,
        costs: StepCosts | None = None,
        steps_are_steady: bool = False,
    ) -> None:
        """`chunk_size` is the most prompt tokens in a step.

        With `chunk_size_is_fixed`, a step may take that many even if it then misses the gap target.
        A stream's token passes through `num_stages` pipeline stages, and so takes that many steps.
        `costs` and `steps_are_steady` are for the simulator, whose workers measure nothing.
        """
        self.chunk_size = chunk_size
        self._chunk_size_is_fixed = chunk_size_is_fixed
        self._own_targets = self._targets = targets or LatencyTargets()
        self.num_stages = num_stages
        self._estimator = CostEstimator(costs)
        # The margin is at its widest until a full history has shown how much the steps vary.
        self._overruns_s = deque([0.0 if steps_are_steady else math.inf], maxlen=_NUM_OVERRUNS)
        self._max_overrun_s = self._overruns_s[0]
        self._streams = 0, 0.0  # How many streams run, and their tokens of context.

    def follow_router(self, targets: LatencyTargets) -> None:
        """Takes each of a router's targets that the worker's own flags do not set."""
        own = self._own_targets
        self._targets = LatencyTargets(
            own.ttft_target_s or targets.ttft_target_s, own.itl_target_s or targets.itl_target_s
        )

    def set_streams(self, num_streams: int, context_tokens: float) -> None:
        """Says which streams the next step has. `context_tokens` is summed over them."""
        self._streams = num_streams, context_tokens

    def record(self, size: StepSize, time_s: float) -> None:
        """Learns from a step that has completed."""
        if size.num_streams and size.prefill_tokens:
            self._overruns_s.append(time_s - size.time_s(self._estimator.costs))
            self._max_overrun_s = max(self._overruns_s)
        self._estimator.record(size, time_s)

    @property
    def pacing(self) -> WorkerPacing:
        """The costs, targets and step sizes that are in force. Any thread may read this."""
        costs, targets, streams = self._estimator.costs, self._targets, self._streams
        itl_target_s = targets.itl_target_s or max(
            _DEFAULT_ITL_STEPS * costs.decode_step_s(1, 0) * self.num_stages, _DEFAULT_ITL_FLOOR_S
        )
        ttft_target_s = targets.ttft_target_s or max(
            _DEFAULT_TTFT_PROMPTS * costs.prefill_s(0, 2048), _DEFAULT_TTFT_FLOOR_S
        )
        streams_s = costs.decode_step_s(*streams) if streams[0] else 0.0
        target_s = itl_target_s / self.num_stages
        # A default target is not worth the throughput that a wide margin costs.
        margin_s = self._max_overrun_s + _DELIVERY_MARGIN * target_s if targets.itl_target_s else 0
        margin_s = min(max(margin_s, _MIN_MARGIN * target_s), _MAX_MARGIN * target_s)
        min_share = _MIN_CHUNK_SHARE if self._limits_streams(costs) else _MIN_CHUNK_SHARE_RELAXED
        return WorkerPacing(
            costs,
            ttft_target_s,
            itl_target_s,
            streams_s,
            max(target_s - margin_s - streams_s, min_share * streams_s),
            self.chunk_size,
            self._chunk_size_is_fixed,
        )

    def chunk_budget(self) -> ChunkBudget:
        """The budget of the next step, beside the streams that `set_streams` has named."""
        pacing = self.pacing
        if self._chunk_size_is_fixed or not self._streams[0]:
            return ChunkBudget(pacing.costs, self.chunk_size)
        if not pacing.costs.has_prefill:
            return ChunkBudget(pacing.costs, min(self.chunk_size, _UNMEASURED_CHUNK_TOKENS))
        return ChunkBudget(pacing.costs, self.chunk_size, pacing.chunks_s)

    def has_room_for(self, num_streams: int, context_tokens: float, *, is_late: bool) -> bool:
        """Whether --itl-target lets this many streams run. A single stream may always run.

        `is_late` says that the request that wants to start has missed its TTFT target, or will.
        """
        costs, target_s = self._estimator.costs, self._targets.itl_target_s
        if num_streams == 1 or target_s is None or not self._limits_streams(costs):
            return True
        num_steps = min(self.num_stages, num_streams)  # A pipeline divides the streams among steps.
        step_s = costs.decode_step_s(num_streams / num_steps, context_tokens / num_steps)
        gap_s = step_s * self.num_stages
        return gap_s <= target_s * (_LATE_STREAMS_SHARE if is_late else _STREAMS_SHARE)

    def _limits_streams(self, costs: StepCosts) -> bool:
        """Whether --itl-target is given, and one stream can meet it.

        Holding back streams for a target that no stream can meet would only lose throughput.
        """
        target_s = self._targets.itl_target_s
        return target_s is not None and costs.decode_step_s(1, 0) * self.num_stages < target_s
