"""Records each finished request: in metrics and, if enabled, in spans and a log line."""

import logging
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from kvrelay.common.config.settings import RouterSettings
from kvrelay.router.observability.recent_requests import RecentRequests
from kvrelay.router.observability.request_trace import STAGES, RequestTrace
from kvrelay.router.observability.span_exporter import SpanExporter
from kvrelay.worker.metrics import with_model_name

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for a client that disconnected before the reply ended.
_BUCKETS_S = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]


@dataclass(frozen=True)
class _MetricsView:
    """A collector of the metrics as one caller may see them, each with the model's name."""

    metrics: Collector
    model: str
    only_team: str | None  # None shows the series of every team.

    def collect(self) -> Iterator[Metric]:
        team = self.only_team
        for family in with_model_name(self.model, self.metrics.collect()):
            if team is not None:
                family.samples = [s for s in family.samples if s.labels.get("team", team) == team]
            yield family


class Telemetry:
    """Owns a router's Prometheus registry and its span exporter."""

    def __init__(
        self,
        model: str,
        settings: RouterSettings,
        collectors: Iterable[Collector],
        recent: RecentRequests,
    ) -> None:
        self._model = model
        self._recent = recent
        self._logs_requests = settings.log_requests
        endpoint = settings.otlp_traces_endpoint
        self._span_exporter = SpanExporter(endpoint, model) if endpoint else None
        self._metrics = metrics = prometheus.CollectorRegistry()
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        prometheus.ProcessCollector(registry=metrics)
        for collector in collectors:
            metrics.register(collector)

        def counter(name: str, help_text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"kvrelay_{name}", help_text, labels, registry=metrics)

        def histogram(name: str, help_text: str, *labels: str) -> prometheus.Histogram:
            name = f"kvrelay_{name}_seconds"
            return prometheus.Histogram(
                name, help_text, labels, registry=metrics, buckets=_BUCKETS_S
            )

        self.first_token = histogram(
            "time_to_first_token", "Time from a request's first byte to its first token", "team"
        )
        self.token_gap = histogram("inter_token_latency", "Time between two tokens of a stream")
        self._duration = histogram("request_duration", "Duration of requests that succeeded")
        self._stage = histogram("request_stage", "A request's time in each stage", "stage")
        self._requests = counter(
            "requests", "Requests by status; 499 if the client left", "team", "status", "team_limit"
        )
        self._tokens = counter(
            "tokens", "Of prompts, their cached part, and outputs", "team", "kind"
        )
        self._keys_file_is_broken = prometheus.Gauge(
            "kvrelay_api_keys_file_broken", "1 while older keys stay in force", registry=metrics
        )
        self._num_timed_requests = 0
        self._stage_totals_s = dict.fromkeys(STAGES, 0.0)

    def note_teams(self, names: Collection[str], *, keys_file_is_broken: bool) -> None:
        """Set the keys file's gauge, and create each new team's series with the value 0.

        If a counter first appeared with the value 1, `increase()` would miss that first request.
        """
        self._keys_file_is_broken.set(keys_file_is_broken)
        for team in names:
            self.first_token.labels(team)
            for status in (200, 429, 503):
                self._requests.labels(team, status, "")
            for kind in ("prompt", "cached", "output"):
                self._tokens.labels(team, kind)

    def record_request(
        self,
        trace: RequestTrace,
        team: str,
        status: int,
        tokens: dict[str, int],
        team_limit: str = "",
    ) -> None:
        """Record a request that has just ended. `tokens` counts "prompt", "cached" and "output".

        `team_limit` names the team's own limit, if that limit refused the request.
        """
        end_s = time.monotonic()
        self._requests.labels(team, status, team_limit).inc()
        for kind, count in tokens.items():
            self._tokens.labels(team, kind).inc(count)
        stages_s: dict[str, float] = defaultdict(float)
        for start, until_s in trace.intervals(end_s):
            stages_s[start.stage] += until_s - start.start_s
        self._num_timed_requests += bool(stages_s)
        for stage, seconds in stages_s.items():
            self._stage.labels(stage).observe(seconds)
            self._stage_totals_s[stage] += seconds
        self._recent.record(trace, status, tokens.get("output", 0), stages_s)
        if status == 200:
            self._duration.observe(end_s - trace.start_s)
        if self._span_exporter:
            self._span_exporter.export(trace, team, end_s, status, tokens)
        if self._logs_requests:
            figures = [f"{kind}_tokens={count}" for kind, count in tokens.items()]
            figures += [f"{stage}_s={seconds:.3f}" for stage, seconds in stages_s.items()]
            figures.append(f"team={team}")
            logger.info("request %s: status=%d %s", trace.request_id, status, " ".join(figures))

    def describe_stages(self) -> dict[str, Any]:
        """The time that all requests have spent in each stage, for `GET /cluster`."""
        return {"requests": self._num_timed_requests, "seconds": self._stage_totals_s}

    def render_metrics(self, only_team: str | None = None) -> bytes:
        """With `only_team`, leave out the series of every other team."""
        return prometheus.generate_latest(_MetricsView(self._metrics, self._model, only_team))

    def close(self) -> None:
        if self._span_exporter:
            self._span_exporter.close()
