"""Prints the drill list, the dry-run plan and the report of `kvrelay drill`."""

import json
import sys
from pathlib import Path

from kvrelay.cli.output_files import write_atomically
from kvrelay.cli.tables import print_table
from kvrelay.common.errors import ConfigError, KvrelayError
from kvrelay.drills.faults.catalog import DRILLS
from kvrelay.drills.faults.context import Json
from kvrelay.drills.faults.plan import DrillPlan


def print_list(*, as_json: bool) -> None:
    rows = [
        {
            "name": drill.name,
            "strikes": drill.role or "all",
            "live": not drill.needs_own_cluster,
            "does": drill.description,
        }
        for drill in DRILLS.values()
    ]
    if as_json:
        print(json.dumps({"drills": rows}, indent=2))
    else:
        cells = [
            [row["name"], row["strikes"], "yes" if row["live"] else "no", row["does"]]
            for row in rows
        ]
        print_table(["drill", "strikes", "with --url", "does"], cells)


def print_plans(plans: list[tuple[DrillPlan, dict[str, Json]]], *, as_json: bool) -> None:
    """Print the workers that each drill would inject faults into, or why it would be refused."""
    steps: list[Json] = []
    for plan, workers, drill in ((p, w, drill) for p, w in plans for drill in p.drills(w)):
        steps.append(
            {"name": drill.name, "victims": [], "does": drill.description, "refused": None}
        )
        try:
            steps[-1]["victims"] = plan.victims(drill, workers)
        except ConfigError as error:
            steps[-1]["refused"] = str(error)
    if as_json:
        print(json.dumps({"plan": steps}, indent=2))
        return
    rows = [
        [
            step["name"],
            ", ".join(step["victims"]),
            f"REFUSED: {step['refused']}" if step["refused"] else step["does"],
        ]
        for step in steps
    ]
    print_table(["drill", "would strike", "and"], rows)


def print_report(report: Json, folder: Path, *, as_json: bool) -> None:
    """Print the results, write the report files, and exit with an error unless all passed."""
    from kvrelay.drills.faults.timeline import render  # jinja2 is slow to import.

    text = json.dumps(report, indent=2)
    if as_json:
        print(text)
    else:
        _print_results(report)
    write_atomically(folder / "report.json", f"{text}\n".encode())
    write_atomically(folder / "timeline.html", render(report).encode())
    print(f"wrote report.json and timeline.html in {folder}", file=sys.stderr)
    if report["interrupted"]:
        print("interrupted: the faults were undone", file=sys.stderr)
        sys.exit(130)
    if not report["passed"]:
        failed = [drill["name"] for drill in report["drills"] if not drill["passed"]]
        raise KvrelayError(f"{', '.join(failed)} failed" if failed else "memory grew in the soak")


def _verdict(drill: Json) -> str:
    if not drill["passed"]:
        return "FAILED"
    # `counts_only`: this cluster's tokens are not reproducible, so only their number was compared.
    return "passed (counts only)" if drill["counts_only"] else "passed"


def _print_results(report: Json) -> None:
    rows = [
        [
            drill["name"],
            _verdict(drill),
            "yes" if drill["fired"] else "NO",
            len(drill["requests"]),
            sum(request["outcome"] == "lost" for request in drill["requests"]),
            f"{drill['longest_ttft_s']:.2f} s",
            f"{drill['longest_stall_s']:.2f} s",
            f"{drill['duration_s']:.1f} s",
        ]
        for drill in report["drills"]
    ]
    print_table(
        ["drill", "result", "fired", "requests", "lost", "worst TTFT", "longest stall", "took"],
        rows,
    )
    for drill in report["drills"]:
        for check in (check for check in drill["checks"] if not check["passed"]):
            print(f"{drill['name']}: not true that {check['name']}. {check['detail']}".rstrip())
    for role, peak in (report["memory"] or {}).get("peak_rss", {}).items():
        earlier, last = (peak[key] >> 20 for key in ("earlier_bytes", "last_third_bytes"))
        print(f"peak RSS of {role}: {earlier} MiB, and {last} MiB in the last third")
    print(f"Compared: {report['compared']}.")
