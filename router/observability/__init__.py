"""What a router tells operators: Prometheus metrics, OpenTelemetry spans and worker reports.

Start at `telemetry.py`, which turns each `RequestTrace` into metrics, spans and a log line.
`cluster_report.py` builds `GET /cluster` from `recent_requests.py`, `worker_activity.py`,
`worker_report.py` and `verdict.py`.
"""
