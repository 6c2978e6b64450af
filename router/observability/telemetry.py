"""What the router measures of its requests: metrics, and if asked, spans and a line of log."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvrelay.common.config.settings import RouterSettings
from kvrelay.router.dispatch.dispatcher import Dispatcher
from kvrelay.router.observability.request_trace import STAGES, RequestTrace
from kvrelay.router.observability.span_exporter import SpanExporter
from kvrelay.router.workers.registry import WorkerRegistry
from kvrelay.worker.metrics import gateway_metrics, worker_metrics

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499
_BUCKETS_S = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]
_TOTALS = {
    "failovers": "Attempts that failed, and were made again",
    "given_up": "Requests that failover gave up",
    "prefill_fallbacks": "Attempts that had to do without the cluster's prefill workers",
}


class Telemetry:
    def __init__(
        self, model: str, settings: RouterSettings, registry: WorkerRegistry, dispatcher: Dispatcher
    ) -> None:
        self._model = model
        self._logs_requests = settings.log_requests
        self._registry = registry
        self._dispatcher = dispatcher
        self.tracing = (
            SpanExporter(endpoint, model) if (endpoint := settings.otlp_traces_endpoint) else None
        )
        self._metrics = metrics = prometheus.CollectorRegistry()
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        prometheus.ProcessCollector(registry=metrics)
        metrics.register(self)

        def counter(name: str, text: str, label: str) -> prometheus.Counter:
            return prometheus.Counter(f"kvrelay_{name}", text, [label], registry=metrics)

        def histogram(name: str, text: str, *labels: str) -> prometheus.Histogram:
            name = f"kvrelay_{name}_seconds"
            return prometheus.Histogram(name, text, labels, registry=metrics, buckets=_BUCKETS_S)

        self.first_token = histogram("time_to_first_token", "From the request's first byte")
        self.token_gap = histogram("inter_token_latency", "Between two tokens of a stream")
        self._duration = histogram("request_duration", "Of requests that succeeded")
        self._stage = histogram("request_stage", "A request's time in each stage", "stage")
        self._requests = counter("requests", "By status; 499 if the client left", "status")
        self._tokens = counter("tokens", "Of prompts, their cached part, and outputs", "kind")
        for status in (200, 429, 503):  # A series that begins at 1 shows no increase.
            self._requests.labels(status)
        self._num_timed = 0
        self._stages_s = dict.fromkeys(STAGES, 0.0)

    def finish(self, journey: RequestTrace, status: int, tokens: dict[str, int]) -> None:
        end_s = time.monotonic()
        self._requests.labels(status).inc()
        for kind, count in tokens.items():
            self._tokens.labels(kind).inc(count)
        stages_s: dict[str, float] = defaultdict(float)
        for leg, until_s in journey.legs(end_s):
            stages_s[leg.stage] += until_s - leg.start_s
        self._num_timed += bool(stages_s)
        for stage, seconds in stages_s.items():
            self._stage.labels(stage).observe(seconds)
            self._stages_s[stage] += seconds
        if status == 200:
            self._duration.observe(end_s - journey.start_s)
        if self.tracing:
            self.tracing.record(journey, end_s, status, tokens)
        if self._logs_requests:
            figures = [f"{kind}_tokens={count}" for kind, count in tokens.items()]
            figures += [f"{stage}_s={seconds:.3f}" for stage, seconds in stages_s.items()]
            logger.info("request %s: status=%d %s", journey.request_id, status, " ".join(figures))

    def stages(self) -> dict[str, Any]:
        return {"requests": self._num_timed, "seconds": self._stages_s}

    def render(self) -> bytes:
        return prometheus.generate_latest(self._metrics)

    def collect(self) -> Iterator[Metric]:
        """Workers' figures are those of the last poll, so a silent one delays no scrape."""
        for name, text in _TOTALS.items():
            yield CounterMetricFamily(f"kvrelay_{name}", text, self._dispatcher.totals[name])
        in_hand = self._dispatcher.num_requests
        yield GaugeMetricFamily("kvrelay_requests_in_flight", "In this router", in_hand)
        labels, workers = ["role", "address", "worker"], self._registry.workers
        up = GaugeMetricFamily("kvrelay_worker_up", "1 if it is ready or draining", labels=labels)
        restarts = CounterMetricFamily(
            "kvrelay_worker_restarts", "As seen from here", labels=labels
        )
        for worker in workers:
            up.add_metric(named := [worker.role, worker.address or "", worker.id], worker.is_up)
            restarts.add_metric(named, worker.restarts)
        # Workers that a DNS name has lost are forgotten, and have no series of their own.
        ready = GaugeMetricFamily("kvrelay_workers_ready", "Of each role in use", labels=["role"])
        for role in ["decode", *["prefill"] * self._registry.expects_prefill]:
            ready.add_metric([role], sum((w.role, w.status) == (role, "ready") for w in workers))
        yield from (up, restarts, ready)
        states = {worker.address or "": worker.state for worker in workers if worker.is_up}
        yield from worker_metrics(list(states.items()))
        # Every request has a decode worker, where it waits until prefill is ready for it too.
        decodes = [state for state in states.values() if state.role == "decode"]
        running = sum(state.running for state in decodes)
        waiting = max(sum(state.waiting for state in decodes), in_hand - running)
        yield from gateway_metrics(self._model, decodes, waiting, running)
