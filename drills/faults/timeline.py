"""Renders a drill report as one self-contained HTML page, from the template `timeline.html`."""

from importlib.resources import files
from typing import Any

import jinja2

from kvrelay.drills.faults.context import Json
from kvrelay.drills.faults.runner import STALL_S

_STATES = ("starting", "ready", "draining", "unreachable", "dead")


def render(report: Json) -> str:
    template = files("kvrelay.drills.faults").joinpath("timeline.html").read_text(encoding="utf-8")
    drills = [
        {
            **drill,
            "worker_rows": _worker_rows(drill),
            "request_rows": _request_rows(drill["requests"]),
        }
        for drill in report["drills"]
    ]
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined)
    return str(page.render(report=report, drills=drills, stall_s=STALL_S, states=_STATES))


def _worker_rows(drill: Json) -> dict[str, list[Json]]:
    """For each worker, the states that it went through, each with its start and end time."""
    rows: dict[str, list[Json]] = {}
    for moment in drill["moments"]:
        if moment["kind"] in _STATES:
            row = rows.setdefault(moment["worker"], [])
            if row:
                row[-1]["end_s"] = moment["time_s"]
            row.append({**moment, "end_s": drill["duration_s"]})
    return rows


def _request_rows(requests: list[Json]) -> list[list[Any]]:
    """Pack the requests into rows of the chart, so that no two in one row overlap in time."""
    rows: list[list[Json]] = []
    for request in requests:
        row = next((row for row in rows if row[-1]["end_s"] <= request["start_s"]), None)
        if row is None:
            rows.append(row := [])
        row.append(request)
    return rows
