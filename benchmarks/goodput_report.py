"""The results of benchmarks/goodput.py: their JSON file, their tables and their plot."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean

import msgspec
from matplotlib.figure import Figure

from benchmarks.goodput_client import Outcome
from benchmarks.tables import print_markdown
from benchmarks.workloads import WORKLOADS, MachineSpeed
from kvrelay.cli.output_files import write_atomically

_FAMILIES = ("tuned", "split", "colocated", "llama")
_BASELINES = {"Best fixed kvrelay": ("split", "colocated"), "Best llama-server": ("llama",)}


@dataclass(frozen=True)
class TrialKey:
    """What a trial measures. `load` is the rate of arrivals over the machine's capacity."""

    server: str
    workload: str
    load: float
    seed: int


@dataclass(frozen=True)
class Trial:
    key: TrialKey
    outcomes: list[Outcome]


@dataclass
class Results:
    """The contents of the results file. All trials share one machine, speed and window."""

    machine: str
    speed: MachineSpeed
    window_s: float
    trials: list[Trial] = field(default_factory=list)

    def add(self, trial: Trial) -> None:
        self.trials = [*(old for old in self.trials if old.key != trial.key), trial]

    def servers(self) -> list[str]:
        names = {trial.key.server for trial in self.trials}
        return sorted(names, key=lambda name: (_FAMILIES.index(_family(name)), len(name), name))

    def loads(self, workload: str) -> list[float]:
        return sorted({trial.key.load for trial in self.trials if trial.key.workload == workload})

    def goodputs(self, server: str, workload: str, load: float) -> dict[int, float]:
        """Good requests per second of the arrival window, by seed."""
        return {
            trial.key.seed: sum(each.is_good(self.speed.targets) for each in trial.outcomes)
            / self.window_s
            for trial in self.trials
            if trial.key == TrialKey(server, workload, load, trial.key.seed)
        }


def load_results(path: Path) -> Results:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Results)
    except (OSError, msgspec.DecodeError) as error:
        raise SystemExit(f"cannot read {path}: {error}. Name another --out.") from error


def save_results(results: Results, path: Path) -> None:
    write_atomically(path, msgspec.json.encode(results))


def compare(results: Results, families: tuple[str, ...], workload: str, loads: list[float]) -> str:
    """The tuned server's goodput over that of the strongest server in `families`.

    Each server is credited with its best load among `loads`. Two servers are compared only on the
    seeds that both have run.
    """

    def at_best_load(server: str) -> dict[int, float]:
        by_load = (results.goodputs(server, workload, load) for load in loads)
        return max(by_load, key=lambda by_seed: mean(by_seed.values() or [-1]))

    ours, shares = at_best_load("tuned"), []
    for server in (name for name in results.servers() if _family(name) in families):
        theirs = at_best_load(server)
        if pairs := [(ours[seed], theirs[seed]) for seed in ours.keys() & theirs.keys()]:
            our_sum, their_sum = map(sum, zip(*pairs, strict=True))
            shares.append((their_sum / (our_sum + their_sum or 1), server, pairs))
    if not shares:
        return "not measured"
    share, server, pairs = max(shares)
    if not share:
        return "none had a good request"
    by_seed = [our / their if their else float("inf") for our, their in pairs]
    return f"{(1 - share) / share:.2f}x ({min(by_seed):.2f} to {max(by_seed):.2f}), {server}"


def print_report(results: Results) -> None:
    speed, targets = results.speed, results.speed.targets
    cells = [(workload, load) for workload in WORKLOADS for load in results.loads(workload)]
    rows = [
        ["Offered", *(f"{load * speed.capacity(workload):.2f}" for workload, load in cells)],
        *(
            [server, *(_spread(results.goodputs(server, *cell)) for cell in cells)]
            for server in results.servers()
        ),
    ]
    title = (
        f"{results.machine}. Goodput: requests per second of a {results.window_s:.1f} s window "
        f"with TTFT within {targets.ttft_s} s and every gap within {targets.itl_s * 1e3:.0f} ms. "
        "The mean of the seeds, and their range."
    )
    print_markdown(title, ["Server", *(f"{name}, {load}x" for name, load in cells)], rows)
    rows = []
    for workload in filter(results.loads, WORKLOADS):
        loads = results.loads(workload)
        choices = {f"{load}x": [load] for load in loads} | {"each server's best": loads}
        for label, among in choices.items():
            ratios = (compare(results, group, workload, among) for group in _BASELINES.values())
            rows.append([workload, label, *ratios])
    title = "The tuned server's goodput over its strongest rival's, and the range over the seeds."
    print_markdown(title, ["Workload", "Load", *_BASELINES], rows)
    for trial in results.trials:
        if errors := [outcome.error for outcome in trial.outcomes if outcome.error]:
            print(f"{len(errors)} requests failed in {trial.key}: {errors[0]!r}")


def plot(results: Results, path: Path) -> None:
    """Draw a panel for each workload and load, with a bar for each server and a dot per seed."""
    workloads, servers = list(filter(results.loads, WORKLOADS)), results.servers()
    loads = sorted({trial.key.load for trial in results.trials})
    size = 1.5 + 3.2 * len(workloads), 0.6 + (0.9 + 0.22 * len(servers)) * len(loads)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(loads), len(workloads), sharex="col", sharey=True, squeeze=False)
    for load, row in zip(loads, panels, strict=True):
        for workload, panel in zip(workloads, row, strict=True):
            for position, server in enumerate(servers):
                if values := list(results.goodputs(server, workload, load).values()):
                    panel.barh(position, mean(values), color=f"C{_FAMILIES.index(_family(server))}")
                    panel.plot(values, [position] * len(values), "k.", markersize=4)
            panel.axvline(load * results.speed.capacity(workload), color="grey", linestyle=":")
            panel.set_title(f"{workload}, at {load}x capacity", size="medium")
    panels[0][0].set_yticks(range(len(servers)), servers)
    panels[0][0].invert_yaxis()
    figure.supxlabel("Good requests per second. Dots: seeds. Dotted line: offered", size="medium")
    figure.suptitle(results.machine, size="small")
    figure.savefig(path, dpi=100)


def _family(server: str) -> str:
    return server.partition("-")[0]


def _spread(by_seed: dict[int, float]) -> str:
    values = by_seed.values()
    return f"{mean(values):.2f} ({min(values):.1f} to {max(values):.1f})" if values else ""
