"""The simulated controller: starts the workers, and carries out the real autoscaler's decisions."""

from collections.abc import Callable
from functools import partial

from kvrelay.drills.simulator.clock import VirtualClock
from kvrelay.drills.simulator.router import SimulatedRouter
from kvrelay.drills.simulator.settings import SimulatedAutoscaling
from kvrelay.drills.simulator.worker.worker import SimulatedWorker
from kvrelay.router.sizing.autoscaler import Autoscaler, Decision
from kvrelay.router.sizing.demand import DemandMeter
from kvrelay.router.sizing.need import ClusterSize, Need

_POLL_S = 2.0
_MAX_POLLS = 100_000  # A longer trace is polled less often.


class SimulatedController:
    """Owns the workers, and adds up their time, including start-up and draining."""

    def __init__(
        self,
        size: ClusterSize,
        new_worker: Callable[[str, str], SimulatedWorker],
        router: SimulatedRouter,
        clock: VirtualClock,
    ) -> None:
        """`new_worker` builds a worker from its id and its role."""
        self.workers: list[SimulatedWorker] = []  # Every worker, including removed ones.
        self.decisions: list[tuple[float, Decision]] = []  # Each with its time.
        self._size = size
        self._new_worker = new_worker
        self._router = router
        self._clock = clock
        self._staying: list[SimulatedWorker] = []
        self._draining: list[SimulatedWorker] = []
        self._seconds = {"prefill": 0.0, "decode": 0.0}
        self._counted_until_s = 0.0
        for role, count in size._asdict().items():
            for _ in range(count):
                router.add_worker(self._start_worker(role))

    def worker_seconds(self) -> dict[str, float]:
        """The time of all workers so far, by role."""
        for worker in (*self._staying, *self._draining):
            self._seconds[worker.view.role] += self._clock.now_s - self._counted_until_s
        self._counted_until_s = self._clock.now_s
        return dict(self._seconds)

    def autoscale(self, settings: SimulatedAutoscaling, meter: DemandMeter, until_s: float) -> None:
        autoscaler = Autoscaler(settings.min_workers, settings.max_workers)
        interval_s = max(_POLL_S, until_s / _MAX_POLLS)

        def poll() -> None:
            now_s = self._clock.now_s
            self.worker_seconds()
            self._draining = [worker for worker in self._draining if worker.view.num_requests]
            polled = (*self._staying, *self._draining)
            meter.record(now_s, {worker.view.id: worker.state() for worker in polled})
            need = Need.of(meter.demand) if meter.demand else None
            decision = autoscaler.decide(now_s, self._size, need) if need else None
            if decision and self._carry_out(decision, settings):
                self.decisions.append((now_s, decision))
                self._size = decision.size
            if now_s + interval_s < until_s:
                self._clock.after(interval_s, poll)

        poll()

    def _carry_out(self, decision: Decision, settings: SimulatedAutoscaling) -> bool:
        """False if the decision must wait for workers that are still starting or switching."""
        router, role = self._router, decision.role
        if decision.action == "add":
            for _ in range(decision.count):
                worker = self._start_worker(role)
                self._clock.after(settings.startup_s, partial(router.add_worker, worker))
            return True
        if decision.action == "switch":
            role = "prefill" if role == "decode" else "decode"
        serving = [worker for worker in self._staying if worker.view in router.serving[role]]
        if len(serving) < decision.count + (role == "decode"):
            return False
        for worker in sorted(serving, key=lambda w: w.scheduler.num_running)[: decision.count]:
            if decision.action == "remove":
                router.drain(worker)
                self._staying.remove(worker)
                self._draining.append(worker)
            else:
                router.evict(worker)
                worker.view.role, worker.view.turnover = decision.role, None
                self._clock.after(settings.switch_s, partial(router.add_worker, worker))
        return True

    def _start_worker(self, role: str) -> SimulatedWorker:
        self.workers.append(worker := self._new_worker(f"worker-{len(self.workers)}", role))
        self._staying.append(worker)
        return worker
