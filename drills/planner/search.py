"""Searches for the smallest cluster that reaches an *attainment*: a share of good requests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvrelay.common.errors import ConfigError
from kvrelay.drills.load.goodput import Targets
from kvrelay.drills.planner.bounds import mean_demand, why_impossible
from kvrelay.drills.simulator.costs import CostModel
from kvrelay.drills.simulator.settings import SimulatedCluster, SimulationSettings
from kvrelay.drills.simulator.simulation import Simulation, Workload
from kvrelay.router.sizing.need import ClusterSize, Need

_FIRST_GUESS_SHARE = 0.9  # Of the workers that the autoscaler would want, with its spare ones.
_MAX_GUESS_MULTIPLE = 16  # A cluster that is this many times the first guess is nearly idle.


@dataclass(frozen=True)
class Trial:
    """The simulation of one size. A trial stops once too many requests have missed a target."""

    size: ClusterSize
    attainment: float  # Over the requests that had arrived when the trial ended.
    trace_share: float  # The share of the trace's requests that had arrived by then.
    figures: dict[str, Any] | None  # As `kvrelay simulate` gives them. None if the size fails.


class _TooManyMissesError(Exception):
    """Ends a trial."""


class SizeSearch:
    """Finds the fewest workers, and their roles, by simulating a few sizes.

    The search first divides the workers between the roles in proportion to the trace's work, and
    finds the smallest such cluster that *passes*: that reaches the attainment. It then tries one
    worker fewer at other ratios, colocated included, and repeats while any of them passes.
    """

    def __init__(
        self,
        workload: Workload,
        costs: CostModel,
        settings: SimulationSettings,
        attainment: float,
        on_trial: Callable[[Trial], object] = lambda trial: None,
    ) -> None:
        """`settings` must have both targets."""
        ttft_s, itl_s = settings.targets.ttft_target_s, settings.targets.itl_target_s
        assert ttft_s
        assert itl_s
        self.trials: dict[ClusterSize, Trial] = {}
        self._workload, self._costs, self._settings = workload, costs, settings
        self._targets = Targets(ttft_s, itl_s)
        self._attainment = attainment
        self._on_trial = on_trial
        self._need = Need.of(mean_demand(workload.trace, costs, settings, self._targets))

    def run(self, max_workers: int) -> Trial:
        """The best trial of the fewest workers. Raises, with the reason, if no size passes."""
        costs, trace = self._costs, self._workload.trace
        chunk_size = self._settings.chunk_size(costs.device)
        if reason := why_impossible(trace, costs, chunk_size, self._targets, self._attainment):
            raise ConfigError(reason)
        total = self._fewest_in_proportion(max_workers)
        while total > 1 and any(map(self._passes, self._sizes(total - 1))):
            total -= 1
        self._passes(ClusterSize(0, total))
        passed = [t for t in self.trials.values() if t.figures and t.size.total == total]
        return max(passed, key=lambda trial: (trial.attainment, -trial.size.prefill))

    def _fewest_in_proportion(self, max_workers: int) -> int:
        guess = max(round(self._need.size.total * _FIRST_GUESS_SHARE), 1)
        most = min(max_workers, _MAX_GUESS_MULTIPLE * (guess + 1), 2 * len(self._workload.trace))
        failing, passing = 0, most + 1  # The largest total known to fail, and the least to pass.
        total, stride = min(guess, most), max(guess // 8, 1)
        while passing - failing > 1:
            if self._passes(self._sizes(total)[0]):
                passing, total = total, total - stride
            else:
                failing, total = total, min(total + stride, most)
            stride *= 2
            if not failing < total < passing:
                total = (failing + passing) // 2
        if passing > most and not any(map(self._passes, self._sizes(most))):
            raise ConfigError(self._explain_failure(most, max_workers))
        return min(passing, most)

    def _sizes(self, total: int) -> list[ClusterSize]:
        """The ways to give roles to `total` workers that are worth a trial, the likeliest first."""
        need, step = self._need, max(total // 8, 1)
        prefill = int(total * need.prompts / (need.prompts + need.streams or 1))
        counts = [min(max(n, 0), total - 1) for n in (prefill, 0, prefill - step, prefill + step)]
        return [ClusterSize(count, total - count) for count in dict.fromkeys(counts)]

    def _passes(self, size: ClusterSize) -> bool:
        if size not in self.trials:
            self.trials[size] = trial = self._simulate(size)
            self._on_trial(trial)
        return self.trials[size].figures is not None

    def _simulate(self, size: ClusterSize) -> Trial:
        blocks, num_requests = self._costs.blocks, len(self._workload.trace)
        cluster = SimulatedCluster("kv_aware", size.prefill, blocks, size.decode, blocks)
        simulation = Simulation(self._workload, cluster, self._costs, self._settings)

        def stop_if_failed() -> None:
            if (num_requests - simulation.count_missed()[0]) / num_requests < self._attainment:
                raise _TooManyMissesError

        try:
            figures = simulation.run(stop_if_failed).figures
        except _TooManyMissesError:
            num_missed, num_arrived = simulation.count_missed()
            return Trial(size, 1 - num_missed / num_arrived, num_arrived / num_requests, None)
        attainment = figures["attainment"]
        return Trial(size, attainment, 1.0, figures if attainment >= self._attainment else None)

    def _explain_failure(self, most: int, max_workers: int) -> str:
        best = max(trial.attainment for trial in self.trials.values())
        cause = (
            f"On average, {self._need.reason}. Raise --max-workers, or relax the targets."
            if most == max_workers
            else "So many workers are nearly idle, so the misses come from requests that need a "
            "cached prefix, or that share steps with others. Relax the targets, or raise --blocks."
        )
        return (
            f"no cluster of up to {most} workers meets the targets for {self._attainment * 100:g}% "
            f"of the requests: the best reached about {best:.0%}. {cause}"
        )
