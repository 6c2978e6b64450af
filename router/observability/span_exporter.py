"""Exports finished requests as OpenTelemetry spans: one for the request, one for each stage."""

import time
from urllib.parse import urlsplit

from kvrelay.common.errors import ConfigError
from kvrelay.router.observability.request_trace import RequestTrace

_EXPORT_TIMEOUT_S = 2


class SpanExporter:
    """Sends spans from a background thread. If its queue fills up, spans are dropped."""

    def __init__(self, endpoint: str, model: str) -> None:
        """`endpoint` is a collector's OTLP/HTTP address. OpenTelemetry is an optional extra."""
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError as error:
            raise ConfigError(
                f"--otlp-traces-endpoint needs OpenTelemetry ({error}). "
                "In a clone, run: pip install '.[otel]'"
            ) from error
        url = endpoint if "://" in endpoint else f"http://{endpoint}"
        url = url if urlsplit(url).path.strip("/") else f"{url.rstrip('/')}/v1/traces"
        self._model = model
        self._provider = TracerProvider(resource=Resource.create({"service.name": "kvrelay"}))
        self._provider.add_span_processor(
            BatchSpanProcessor(OTLPSpanExporter(url, timeout=_EXPORT_TIMEOUT_S))
        )
        self._tracer = self._provider.get_tracer("kvrelay")

    def export(
        self, request: RequestTrace, team: str, end_s: float, status: int, tokens: dict[str, int]
    ) -> None:
        from opentelemetry import propagate, trace

        # A trace's times are monotonic, and a span's are nanoseconds since the epoch.
        offset_s = time.time() - time.monotonic()

        def epoch_ns(time_s: float) -> int:
            return int((time_s + offset_s) * 1e9)

        attributes = {"kvrelay.request_id": request.request_id}
        caller = propagate.extract({"traceparent": request.traceparent})
        root = self._tracer.start_span(
            "request",
            caller,
            trace.SpanKind.SERVER,
            attributes,
            start_time=epoch_ns(request.start_s),
        )
        root.set_attributes(
            {"gen_ai.request.model": self._model, "http.response.status_code": status}
        )
        root.set_attribute("kvrelay.team", team)
        root.set_attributes({f"kvrelay.{kind}_tokens": count for kind, count in tokens.items()})
        if status >= 500:
            root.set_status(trace.StatusCode.ERROR)
        parent = trace.set_span_in_context(root)
        for start, until_s in request.intervals(end_s):
            on_worker = {**attributes, "kvrelay.worker": start.worker}
            span = self._tracer.start_span(
                start.stage, parent, attributes=on_worker, start_time=epoch_ns(start.start_s)
            )
            span.end(epoch_ns(until_s))
        root.end(epoch_ns(end_s))

    def close(self) -> None:
        self._provider.shutdown()
