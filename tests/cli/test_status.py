"""`kvrelay status`, and the two routes that it shares with the status page."""

import contextlib

import pytest

from kvrelay.cli.commands import status
from kvrelay.common.config.flags import FlagParser
from tests.support.models import random_tokens
from tests.support.programs import BIN, Cluster, Program, wait_for
from tests.support.stand_in_cluster import stand_in_cluster


@pytest.fixture
def cluster(tiny):
    with stand_in_cluster(tiny(), ["prefill", "decode"], "--ttft-target", 600) as cluster:
        yield cluster


def shown_by_status(cluster, capsys):
    status.add_arguments(parser := FlagParser())
    capsys.readouterr()
    status.run(parser.parse_args(["--url", cluster.url]))
    return capsys.readouterr().out


def complete(cluster, pauses_s, **fields):
    cluster.workers[1].reply = [(pause_s, 70) for pause_s in pauses_s]
    cluster.send("POST /v1/completions", {"prompt": "Hi", **fields}).raise_for_status()


def test_a_long_queue_on_decode_is_named_though_finished_requests_never_waited(cluster, capsys):
    complete(cluster, [0])
    assert shown_by_status(cluster, capsys).endswith("No role is short.\n")
    for worker in cluster.workers:  # A request with a handoff is in both workers' queues.
        worker.state.waiting = 187
    verdict = "187 requests are waiting for pages or a slot on decode: add decode workers."
    assert shown_by_status(cluster, capsys).endswith(f"{verdict}\n")
    assert cluster.send("GET /cluster/summary").json()["verdict"]["text"] == verdict


def test_one_stall_among_many_tokens_misses_the_gap_target(cluster, capsys):
    complete(cluster, [0] * 150 + [0.6] + [0] * 10, max_tokens=200)
    complete(cluster, [0])
    complete(cluster, [0], priority=1)
    report = cluster.send("GET /cluster").json()
    # The router's flag sets one target, and the decode worker's own default the other.
    assert report["targets"] == {"ttft_s": 600, "itl_s": 0.25}
    assert report["workers"][1]["pacing"]["itl_target_s"] == 0.25
    assert report["workers"][1]["engine"] == "kvrelay"
    assert (report["recent"]["requests"], report["recent"]["missed_gap"]) == (3, 1)
    assert "1 of 2 requests met both targets" in shown_by_status(cluster, capsys)


def test_a_workers_text_cannot_control_the_terminal(cluster, capsys):
    state = cluster.workers[1].state
    state.last_error = state.warning = "\x1b[2Jgone"
    state.totals.received_tokens["\x1b[2Jgone"] = 1
    shown = shown_by_status(cluster, capsys)
    assert "last error of decode-0: \\x1b[2Jgone\n" in shown
    assert "\x1b" not in shown


def test_the_summary_is_a_part_of_the_report_and_polls_no_worker(cluster):
    report, decode = cluster.send("GET /cluster").json(), cluster.workers[1]
    num_polls = decode.num_polls
    summaries = [cluster.send("GET /cluster/summary").json() for _ in range(50)]
    assert decode.num_polls - num_polls < 25  # The routine poll goes on, once a second.
    assert summaries[0].keys() == report.keys()
    assert summaries[0]["workers"][1].items() <= report["workers"][1].items()


@pytest.mark.slow
@pytest.mark.parametrize(("role", "num_slots"), [("prefill", 128), ("decode", 1)])
def test_watching_real_workers_names_the_slow_role_before_any_request_ends(tiny, role, num_slots):
    with Cluster(tiny(), enable_fault_injection=True, max_total_tokens=32768) as cluster:
        api = cluster.split(max_running_requests=num_slots)
        api.pace("decode-0", 0.2)
        if role == "prefill":
            api.pace("prefill-0", 2)
        with contextlib.ExitStack() as requests:
            for seed in range(40):
                requests.enter_context(api.send_raw(api.body(random_tokens(300, seed), 500)))
            wait_for(lambda: api.workers()["prefill-0"]["waiting"] >= 20, "the requests to queue")
            command = BIN / "kvrelay", "status", "--watch", "--interval", 1, "--url", api.url
            watch = requests.enter_context(Program(*command))
            wait_for(lambda: watch.log.count(" workers.\n") >= 8, "eight verdicts")
            verdicts = [line for line in watch.log.splitlines() if line.endswith(" workers.")]
    assert all(line.endswith(f"add {role} workers.") for line in verdicts[3:]), verdicts
    assert "requests are waiting for" in verdicts[-1]
