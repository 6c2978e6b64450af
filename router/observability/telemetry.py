"""Records each finished request: in metrics and, if enabled, in spans and a log line."""

import logging
import time
from collections import defaultdict
from typing import Any

import prometheus_client as prometheus
from prometheus_client.registry import Collector

from kvrelay.common.config.settings import RouterSettings
from kvrelay.router.observability.request_trace import STAGES, RequestTrace
from kvrelay.router.observability.span_exporter import SpanExporter

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for a client that disconnected before the reply ended.
_BUCKETS_S = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]


class Telemetry:
    """Owns a router's Prometheus registry and its span exporter."""

    def __init__(self, model: str, settings: RouterSettings, cluster_metrics: Collector) -> None:
        self._logs_requests = settings.log_requests
        endpoint = settings.otlp_traces_endpoint
        self._span_exporter = SpanExporter(endpoint, model) if endpoint else None
        self._metrics = metrics = prometheus.CollectorRegistry()
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        prometheus.ProcessCollector(registry=metrics)
        metrics.register(cluster_metrics)

        def counter(name: str, help_text: str, label: str) -> prometheus.Counter:
            return prometheus.Counter(f"kvrelay_{name}", help_text, [label], registry=metrics)

        def histogram(name: str, help_text: str, *labels: str) -> prometheus.Histogram:
            name = f"kvrelay_{name}_seconds"
            return prometheus.Histogram(
                name, help_text, labels, registry=metrics, buckets=_BUCKETS_S
            )

        self.first_token = histogram("time_to_first_token", "From the request's first byte")
        self.token_gap = histogram("inter_token_latency", "Between two tokens of a stream")
        self._duration = histogram("request_duration", "Of requests that succeeded")
        self._stage = histogram("request_stage", "A request's time in each stage", "stage")
        self._requests = counter("requests", "By status; 499 if the client left", "status")
        self._tokens = counter("tokens", "Of prompts, their cached part, and outputs", "kind")
        # Export these at 0, because Prometheus sees no increase in a series that begins at 1.
        for status in (200, 429, 503):
            self._requests.labels(status)
        self._num_timed_requests = 0
        self._stage_totals_s = dict.fromkeys(STAGES, 0.0)

    def record_request(self, trace: RequestTrace, status: int, tokens: dict[str, int]) -> None:
        """Record a request that has just ended. `tokens` counts "prompt", "cached" and "output"."""
        end_s = time.monotonic()
        self._requests.labels(status).inc()
        for kind, count in tokens.items():
            self._tokens.labels(kind).inc(count)
        stages_s: dict[str, float] = defaultdict(float)
        for start, until_s in trace.intervals(end_s):
            stages_s[start.stage] += until_s - start.start_s
        self._num_timed_requests += bool(stages_s)
        for stage, seconds in stages_s.items():
            self._stage.labels(stage).observe(seconds)
            self._stage_totals_s[stage] += seconds
        if status == 200:
            self._duration.observe(end_s - trace.start_s)
        if self._span_exporter:
            self._span_exporter.export(trace, end_s, status, tokens)
        if self._logs_requests:
            figures = [f"{kind}_tokens={count}" for kind, count in tokens.items()]
            figures += [f"{stage}_s={seconds:.3f}" for stage, seconds in stages_s.items()]
            logger.info("request %s: status=%d %s", trace.request_id, status, " ".join(figures))

    def describe_stages(self) -> dict[str, Any]:
        """The time that all requests have spent in each stage, for `GET /cluster`."""
        return {"requests": self._num_timed_requests, "seconds": self._stage_totals_s}

    def render_metrics(self) -> bytes:
        return prometheus.generate_latest(self._metrics)

    def close(self) -> None:
        if self._span_exporter:
            self._span_exporter.close()
