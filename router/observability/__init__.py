"""What a router tells operators: Prometheus metrics, OpenTelemetry spans and worker reports.

Start at `telemetry.py`, which turns each `RequestTrace` into metrics, spans and a log line.
"""
