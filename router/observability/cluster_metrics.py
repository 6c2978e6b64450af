"""The metrics that a router computes at each scrape: its own totals and its workers' states."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvrelay.router.observability.counters import DispatchCounters
from kvrelay.router.workers.registry import WorkerRegistry
from kvrelay.worker.metrics import gateway_metrics, worker_metrics

_HELP_OF_TOTALS = {
    "failovers": "Attempts that failed, and were made again",
    "given_up": "Requests that failover gave up",
    "prefill_fallbacks": "Attempts that had to do without the cluster's prefill workers",
}


class ClusterCollector:
    """A Prometheus collector. It reads the workers' last polled states, so a scrape never waits."""

    def __init__(self, model: str, registry: WorkerRegistry, counters: DispatchCounters) -> None:
        self._model = model
        self._registry = registry
        self._counters = counters

    def collect(self) -> Iterator[Metric]:
        for name, total in self._counters.totals().items():
            yield CounterMetricFamily(f"kvrelay_{name}", _HELP_OF_TOTALS[name], total)
        in_flight = self._counters.in_flight
        yield GaugeMetricFamily(
            "kvrelay_requests_in_flight", "Requests that this router is serving", in_flight
        )
        by_team = GaugeMetricFamily(
            "kvrelay_team_requests_in_flight",
            "Requests of each team that has any in this router",
            labels=["team"],
        )
        for team, count in self._counters.in_flight_by_team.items():
            by_team.add_metric([team], count)
        yield by_team
        yield from self._health_metrics()
        states = {w.address or "": w.state for w in self._registry.workers if w.is_up}
        yield from worker_metrics(list(states.items()))
        # Count only decode workers: every request has a decode worker, and waits on that worker
        # during prefill.
        decodes = [state for state in states.values() if state.role == "decode"]
        running = sum(state.running for state in decodes)
        waiting = max(sum(state.waiting for state in decodes), in_flight - running)
        yield from gateway_metrics(self._model, decodes, waiting, running)

    def _health_metrics(self) -> Iterator[Metric]:
        labels, workers = ["role", "address", "worker"], self._registry.workers
        up = GaugeMetricFamily(
            "kvrelay_worker_up", "1 if the worker is ready or draining", labels=labels
        )
        restarts = CounterMetricFamily(
            "kvrelay_worker_restarts",
            "Restarts of the worker that this router has seen",
            labels=labels,
        )
        for worker in workers:
            label_values = [worker.role, worker.address or "", worker.id]
            up.add_metric(label_values, worker.is_up)
            restarts.add_metric(label_values, worker.num_restarts)
        # A worker that drops out of DNS loses its own series, so alerts need a count by role.
        ready = GaugeMetricFamily(
            "kvrelay_workers_ready", "Ready workers of each role that is in use", labels=["role"]
        )
        for role in ["decode", "prefill"] if self._registry.expects_prefill else ["decode"]:
            ready.add_metric([role], sum((w.role, w.status) == (role, "ready") for w in workers))
        yield from (up, restarts, ready)
