"""OpenTelemetry spans: one for a request, and below it one for each stage."""

import time
from urllib.parse import urlsplit

from kvrelay.common.errors import ConfigError
from kvrelay.router.observability.request_trace import RequestTrace

_TIMEOUT_S = 2


class SpanExporter:
    def __init__(self, endpoint: str, model: str) -> None:
        """`endpoint` is a collector's OTLP/HTTP address. Its queue is bounded, and drops spans."""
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
            BatchSpanProcessor(OTLPSpanExporter(url, timeout=_TIMEOUT_S))
        )
        self._tracer = self._provider.get_tracer("kvrelay")

    def record(
        self, journey: RequestTrace, end_s: float, status: int, tokens: dict[str, int]
    ) -> None:
        from opentelemetry import propagate, trace

        offset_s = time.time() - time.monotonic()

        def ns(time_s: float) -> int:
            return int((time_s + offset_s) * 1e9)

        named = {"kvrelay.request_id": journey.request_id}
        caller = propagate.extract({"traceparent": journey.traceparent})
        root = self._tracer.start_span(
            "request", caller, trace.SpanKind.SERVER, named, start_time=ns(journey.start_s)
        )
        root.set_attributes(
            {"gen_ai.request.model": self._model, "http.response.status_code": status}
        )
        root.set_attributes({f"kvrelay.{kind}_tokens": count for kind, count in tokens.items()})
        if status >= 500:
            root.set_status(trace.StatusCode.ERROR)
        parent = trace.set_span_in_context(root)
        for leg, until_s in journey.legs(end_s):
            where = {**named, "kvrelay.worker": leg.worker}
            span = self._tracer.start_span(
                leg.stage, parent, attributes=where, start_time=ns(leg.start_s)
            )
            span.end(ns(until_s))
        root.end(ns(end_s))

    def close(self) -> None:
        self._provider.shutdown()
