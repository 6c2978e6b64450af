"""Turns a cluster's `Demand` into the number of workers that each role needs."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from kvrelay.router.sizing.demand import Demand

# A step of the streams alone should take at most this share of the gap target. The pacer holds
# requests back at 0.6, so this share is lower.
_STREAMS_SHARE = 0.5
_MEMORY_SHARE = 0.8  # Streams should hold at most this share of a worker's pages or slots.
# Arrivals come in bursts, so a load of `n` workers gets this many times `sqrt(n)` spare workers.
_SPARE = 0.25
# When requests queue, the measured work understates the load. So the need is raised by up to this
# share, which it reaches when as many requests wait as run.
_QUEUE_SHARE = 0.5
_STEP_SHARE = 0.75  # A step with chunks is planned to fill this share of the gap target.
_MIN_REMOTE_SHARE = 0.6  # Prefill workers should compute at least this share of the prompts.
# Whole chunks are the cheapest way to compute prompts. So while half of the workers still remain
# for streams, in case the mix shifts, prefill workers should compute this larger share.
_PREFERRED_REMOTE_SHARE = 0.9


class ClusterSize(NamedTuple):
    """A number of workers for each role. With no prefill worker, the cluster is *colocated*."""

    prefill: int
    decode: int

    @property
    def total(self) -> int:
        return self.prefill + self.decode

    def __str__(self) -> str:
        return f"{self.prefill} prefill and {self.decode} decode"


@dataclass(frozen=True)
class Need:
    """The workers that prompts and streams need, in fractions and with room for bursts."""

    prompts: float
    streams: float
    remote_share: float = 1.0  # The least share of `prompts` that prefill workers should compute.

    @classmethod
    def of(cls, demand: Demand) -> Self:
        prompts = demand.prompts
        # Fewer decode workers have longer steps with more streams each, and so pay a step's fixed
        # cost less often. The gap target and a worker's memory both limit the streams in a step.
        streams_s = max(_STREAMS_SHARE * demand.itl_target_s - demand.step_s, demand.step_s / 4)
        fixed_by_gap = demand.streams * demand.step_s / streams_s if streams_s else 0.0
        streams = demand.streams + max(fixed_by_gap, demand.full_steps / _MEMORY_SHARE)
        factor = 1 + _SPARE / math.sqrt(max(prompts + streams, 1))
        factor *= 1 + _QUEUE_SHARE * min(demand.waiting / max(demand.running, 1), 1)
        # Each chunk on a decode worker pays a step's fixed cost. Where that wastes little, decode
        # workers should keep some prompts: unlike prefill workers, they can also take more streams.
        waste = demand.step_s / (_STEP_SHARE * demand.itl_target_s or 1)
        remote_share = min(_MIN_REMOTE_SHARE + waste / 2, 1)
        return cls(prompts * factor, streams * factor, remote_share)

    @property
    def size(self) -> ClusterSize:
        """The cluster that is wanted, with no bounds. It has at least one decode worker."""
        return self.split(max(math.ceil(self.prompts + self.streams), 1))

    def split(self, total: int) -> ClusterSize:
        """The best roles for `total` workers."""
        prefill = math.floor(self.ideal_prefill(total))
        return ClusterSize(prefill, total - prefill)

    def ideal_prefill(self, total: int) -> float:
        """How many of `total` workers should be prefill workers, before rounding down.

        A decode worker can compute prompts, but a prefill worker cannot generate. So spare workers,
        and the fraction of a worker that rounding leaves, go to decode.
        """
        scale = min(total / (self.prompts + self.streams or 1), 1)
        prompts = self.prompts * scale
        preferred = min(prompts * _PREFERRED_REMOTE_SHARE, total / 2)
        return min(max(prompts * self.remote_share, preferred), total - 1)

    @property
    def reason(self) -> str:
        return f"prompts need {self.prompts:.1f} workers and streams need {self.streams:.1f}"
