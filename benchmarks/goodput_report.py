"""The results of benchmarks/goodput.py: their JSON file, their table and their plot.

A *lone* request has the server to itself. In the *overlap*, a long prompt arrives while streams are
decoding. The classes' field names are the keys of the file.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import msgspec
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.goodput_rules import ReplyTiming, Workload, is_good, p99
from benchmarks.tables import print_markdown

FAMILIES = {
    "split": "kvrelay, split",
    "colocated": "kvrelay --prefill 0",
    "llama": "llama-server",
}


@dataclass
class Trial:
    """One run of Poisson arrivals at one rate, within the search for a setting's goodput."""

    rate: float  # Requests per second.
    held: bool  # Enough requests met the latency limits.
    requests: list[ReplyTiming]


@dataclass
class SettingResult:
    """Everything that was measured for one server configuration."""

    family: str
    chunk: int | None  # Prompt tokens per step. None for the server's default.
    lone: ReplyTiming  # The last try of the lone request.
    prompt: ReplyTiming  # The overlap's prompt.
    streams: list[ReplyTiming]  # The overlap's streams, from the prompt's arrival on.
    trials: list[Trial]

    @property
    def name(self) -> str:
        return FAMILIES[self.family] + (f", chunks of {self.chunk:,}" if self.chunk else "")

    @property
    def goodput(self) -> float:
        return max((trial.rate for trial in self.trials if trial.held), default=0)

    @property
    def gap_s(self) -> float:
        """The p99 gap between tokens of the overlap's worst stream."""
        return max(p99(stream.gaps_s) for stream in self.streams)


@dataclass
class GoodputResults:
    """The contents of the results file: every setting's result, for one machine and workload."""

    machine: str
    work: Workload
    settings: dict[str, SettingResult]

    def of(self, family: str) -> list[SettingResult]:
        members = [result for result in self.settings.values() if result.family == family]
        return sorted(members, key=lambda result: result.chunk or 0)


def load(path: Path) -> GoodputResults:
    try:
        return msgspec.json.decode(path.read_bytes(), type=GoodputResults)
    except (OSError, msgspec.DecodeError) as error:
        raise SystemExit(f"cannot read results from {path}: {error}") from error


def save(results: GoodputResults, path: Path) -> None:
    (partial := path.with_suffix(".partial")).write_bytes(msgspec.json.encode(results))
    partial.replace(path)


def describe_goodput(result: SettingResult, work: Workload) -> str:
    if not is_good(result.lone, work):
        return "0: a lone request misses"
    if not result.trials:
        return "not searched"
    if not result.goodput:
        return f"under {min(trial.rate for trial in result.trials):.3g}"
    all_held = all(trial.held for trial in result.trials)
    return f"{result.goodput:.3g}" + (" or more" if all_held else "")


def goodput_ratio(ours: SettingResult, baselines: list[SettingResult], work: Workload) -> str:
    eligible = [baseline for baseline in baselines if is_good(baseline.lone, work)]
    if not eligible:
        return "undefined: at no setting does even a lone request meet both limits"
    if any(is_good(result.lone, work) and not result.trials for result in (ours, *eligible)):
        return "not searched"
    best = max(eligible, key=lambda baseline: baseline.goodput)
    if not best.goodput:
        return "undefined: no setting holds even the lowest rate that was tried"
    figures = f"{describe_goodput(ours, work)} against {describe_goodput(best, work)}"
    return f"{ours.goodput / best.goodput:.2f}x ({figures}, for {best.name})"


def gap_ratio(ours: SettingResult, baselines: list[SettingResult], work: Workload) -> str:
    eligible = [baseline for baseline in baselines if baseline.prompt.ttft_s <= work.ttft_limit_s]
    if not eligible:
        return "undefined: no setting meets the TTFT limit in the overlap"
    best = min(eligible, key=lambda baseline: baseline.gap_s)
    figures = f"{ours.gap_s * 1e3:.0f} ms against {best.gap_s * 1e3:.0f} ms"
    late = ", but split misses the TTFT limit" if ours.prompt.ttft_s > work.ttft_limit_s else ""
    return f"{best.gap_s / ours.gap_s:.2f}x ({figures}, for {best.name}){late}"


def report(results: GoodputResults) -> None:
    work, ordered = results.work, [r for family in FAMILIES for r in results.of(family)]
    rows = [
        [
            result.name,
            describe_goodput(result, work),
            f"{result.lone.ttft_s:.2f} s",
            f"{p99(result.lone.gaps_s) * 1e3:.0f} ms",
            f"{result.prompt.ttft_s:.2f} s",
            f"{result.gap_s * 1e3:.0f} ms",
            f"{max(max(stream.gaps_s) for stream in result.streams) * 1e3:.0f} ms",
        ]
        for result in ordered
    ]
    headings = ["Setting", "Goodput, requests per second", "Lone TTFT", "Lone p99 gap"]
    print_markdown(results.machine, [*headings, "Overlap: TTFT", "p99 gap", "Longest gap"], rows)
    print(
        f"\nIn the overlap, a prompt of {work.input_tokens:,} tokens arrives while {work.streams} "
        f"streams with prompts of {work.stream_input_tokens:,} run. Gaps are the worst stream's."
    )
    timings = [timing for r in ordered for trial in r.trials for timing in trial.requests]
    if assumed := sum(timing.assumed for timing in timings):
        print(
            f"{assumed} of the searches' {len(timings)} requests would have been alone. "
            "They were not sent, and count as their setting's lone request."
        )
    for error in sorted({timing.error for timing in timings} - {""}):
        print(f"A request failed with: {error}")
    for ours in results.of("split"):
        for family, targets in (
            ("llama", (" (target 2x)", " (target 5x)")),
            ("colocated", ("", "")),
        ):
            if baselines := results.of(family):
                print(f"\nSplit against {FAMILIES[family]}:")
                print(f"- Higher goodput{targets[0]}: {goodput_ratio(ours, baselines, work)}")
                print(f"- Lower p99 gap{targets[1]}: {gap_ratio(ours, baselines, work)}")


def plot(results: GoodputResults, path: Path) -> None:
    work, figure = results.work, Figure(figsize=(11, 4.5), layout="constrained")
    frontier, goodput = figure.subplots(1, 2)
    for number, (family, label) in enumerate(FAMILIES.items()):
        if not (members := results.of(family)):
            continue
        colour, chunks = f"C{number}", [result.chunk or 0 for result in members]
        points = [(result.prompt.ttft_s, result.gap_s * 1e3) for result in members]
        frontier.plot(*zip(*points, strict=True), "o-", color=colour, label=label)
        rates = [r.goodput if r.trials or not is_good(r.lone, work) else math.nan for r in members]
        if family == "split":
            goodput.axhline(rates[0], color=colour)
            continue
        goodput.plot(chunks, rates, "o-", color=colour)
        for chunk, point in zip(chunks, points, strict=True):
            frontier.annotate(
                str(chunk), point, (5, 4), textcoords="offset points", color=colour, size="small"
            )
    frontier.axvline(work.ttft_limit_s, color="grey", linestyle=":", label="The limits")
    frontier.axhline(work.gap_limit_s * 1e3, color="grey", linestyle=":")
    frontier.set(title="A prompt arrives while streams run", yscale="log")
    frontier.set(xlabel="The prompt's TTFT (s)", ylabel="The streams' p99 gap (ms)")
    frontier.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    frontier.yaxis.set_major_formatter("{x:,.0f}")
    frontier.yaxis.set_minor_formatter("")
    frontier.legend(fontsize="small")
    sizes = sorted({result.chunk for result in results.settings.values() if result.chunk})
    goodput.set_xscale("log", base=2)
    goodput.set_xticks(sizes, list(map(str, sizes)))
    goodput.set(title="Goodput", xlabel="Prompt tokens in a chunk", ylabel="Requests per second")
    figure.suptitle(results.machine, size="small")
    figure.savefig(path, dpi=100)
