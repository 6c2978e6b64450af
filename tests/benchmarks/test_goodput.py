"""The goodput benchmark's workloads, verdicts and report."""

import contextlib
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from statistics import mean, median

import pytest

from benchmarks import goodput_report
from benchmarks.goodput_client import GoodputClient, Outcome
from benchmarks.goodput_report import Results, Trial, TrialKey, compare
from benchmarks.goodput_servers import kvrelay_flags
from benchmarks.workloads import MAX_CONTEXT_TOKENS, WORKLOADS, Arrival, MachineSpeed, arrivals
from kvrelay.drills.load.goodput import Targets

SPEED = MachineSpeed(prompt_s=0.4, step_s=0.01, batch_step_s=0.03)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_every_seed_offers_the_same_work_in_another_order(workload):
    first, second = (arrivals(workload, 4, 50, seed) for seed in (0, 1))
    assert first == arrivals(workload, 4, 50, 0) != second
    assert len(first) == 200
    for length in ("input_tokens", "output_tokens"):
        assert sorted(getattr(a, length) for a in first) == sorted(
            getattr(a, length) for a in second
        )
    assert max(a.input_tokens + a.output_tokens for a in first) <= MAX_CONTEXT_TOKENS


def test_pauses_are_exponential_and_lengths_are_spread_round_their_median():
    trial = arrivals("prompts", 2, 2000, seed=3)
    pauses_s = [later.time_s - earlier.time_s for earlier, later in pairwise(trial)]
    assert mean(pause_s > 0.5 for pause_s in pauses_s) == pytest.approx(1 / math.e, abs=0.03)
    assert median(a.input_tokens for a in trial) == 512
    assert mean(a.input_tokens > 1024 for a in trial) == pytest.approx(0.083, abs=0.005)


def test_a_machine_of_half_the_speed_gets_twice_the_targets_and_half_the_rate():
    slow = MachineSpeed(0.8, 0.02, 0.06)
    assert (SPEED.targets, slow.targets) == (Targets(2, 0.1), Targets(4, 0.2))
    assert SPEED.capacity("mixed") == pytest.approx(2 * slow.capacity("mixed"))


def test_only_the_tuned_servers_are_told_the_targets():
    names = ["tuned", "split-64", "colocated-32"]
    assert [" ".join(map(str, kvrelay_flags(name, Targets(2, 0.1)))) for name in names] == [
        "--ttft-target 2 --itl-target 0.1",
        "--chunked-prefill-size 64 --max-local-prefill-tokens 32",
        "--chunked-prefill-size 32 --prefill 0",
    ]


@contextlib.contextmanager
def scripted_server():
    """A server whose reply depends on `max_tokens`. Yields its client and a log of its events.

    2 tokens: a whole reply. 3: one token, then silence. 4: a 503. 5: fewer tokens than asked.
    """
    log = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            log.append(script := body["max_tokens"])
            self.send_response(503 if script == 4 else 200)
            self.end_headers()
            usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": 2}
            if script == 3:
                self.wfile.write(b"data: {}\n\n")
                self.rfile.read(1)
                log.append("cancelled")
            elif script != 4:
                self.wfile.write(
                    f"data: {json.dumps({'usage': usage})}\n\ndata: [DONE]\n\n".encode()
                )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = False
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield GoodputClient(f"http://127.0.0.1:{server.server_port}", [7, 8]), log
        finally:
            server.shutdown()


def test_a_stalled_request_is_not_good_and_stays_as_load_until_the_others_are_decided():
    targets = Targets(60, 0.2)
    with scripted_server() as (client, log):
        trial = [Arrival(0, 4, 3), Arrival(0, 4, 4), Arrival(0.6, 4, 2)]
        stalled, refused, whole = client.run_trial(trial, targets)
    assert log.index("cancelled") > log.index(2)
    assert stalled.longest_gap_s > targets.itl_s
    assert "503" in refused.error
    assert [each.is_good(Targets(60, 60)) for each in (stalled, refused, whole)] == [0, 0, 1]


def test_a_server_that_skips_work_stops_the_benchmark():
    with scripted_server() as (client, _), pytest.raises(SystemExit, match="the server computed"):
        client.run_trial([Arrival(0, 4, 5)], Targets(60, 60))


def results_with(good_counts):
    results = Results("a machine", SPEED, window_s=10)
    for (server, load), by_seed in good_counts.items():
        for seed, count in enumerate(by_seed):
            outcomes = [Outcome(1, 0.05, True)] * count + [Outcome(1, 6, True), Outcome(3, 0, True)]
            results.add(Trial(TrialKey(server, "mixed", load, seed), outcomes))
    return results


RESULTS = {
    ("tuned", 1.4): [20, 40, 1],
    ("split-256", 1.4): [10, 10],
    ("colocated-32", 1.4): [20, 20],
    ("llama-32", 1.4): [0, 0],
    ("llama-32", 0.5): [5, 5],
}


def test_a_ratio_is_against_the_strongest_rival_on_the_seeds_that_both_ran():
    results = results_with(RESULTS)
    fixed = compare(results, ("split", "colocated"), "mixed", [1.4])
    assert fixed == "1.50x (1.00 to 2.00), colocated-32"
    assert compare(results, ("llama",), "mixed", [1.4]) == "none had a good request"
    assert compare(results, ("llama",), "mixed", [0.5]) == "not measured"
    assert compare(results, ("llama",), "mixed", [0.5, 1.4]).startswith("6.00x")


def test_results_come_back_from_their_file_as_a_table_and_a_plot(tmp_path, capsys):
    saved = results_with(RESULTS)
    saved.add(Trial(TrialKey("tuned", "mixed", 1.4, 2), [Outcome(1, 0, True)] * 30))
    goodput_report.save_results(saved, tmp_path / "all.json")
    loaded = goodput_report.load_results(tmp_path / "all.json")
    assert loaded == saved
    goodput_report.print_report(loaded)
    assert "| tuned |  | 3.00 (2.0 to 4.0) |" in capsys.readouterr().out
    goodput_report.plot(loaded, tmp_path / "all.png")
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")
