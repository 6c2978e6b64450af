"""`kvrelay drill --url`, and drills on builds that are broken on purpose."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.pair import need_backend
from tests.support.programs import (
    BIN,
    Cluster,
    Program,
    only_error,
    patched,
    run,
    tokens_of,
    wait_for,
)

NO_QUARANTINE = """
from kvrelay.transfer.safety.pending_fences import PendingFences
PendingFences.add = lambda *_: None
"""
NO_FAILOVER = """
from kvrelay.router.dispatch.failover import FailoverState
def give_up(self, failure, *_):
    raise failure.error
FailoverState.note_failure = give_up
"""
FORGETFUL_FAILOVER = """
from kvrelay.router.dispatch.dispatcher import Dispatcher
recover = Dispatcher._recover
async def lose_a_token(self, job, *others):
    del job.output_ids[-1:]
    await recover(self, job, *others)
Dispatcher._recover = lose_a_token
"""
NO_FIRING = """
from kvrelay.common.faults import FaultPoints
FaultPoints.fire = lambda *_: None
"""
NEVER_RELEASED = """
from kvrelay.router.workers.handle import WorkerHandle
WorkerHandle._close_job = lambda *_: None
"""


@pytest.fixture(scope="module")
def cluster(tiny):
    """decode-1 frees quarantined pages at once, and no fault ever fires on decode-2."""
    need_backend("mooncake")
    with Cluster(tiny(), transfer_backend="mooncake", enable_fault_injection=True) as cluster:
        cluster.prefill = cluster.worker("prefill")
        cluster.decodes = [cluster.worker("decode")] + [
            cluster.worker("decode", command=patched("decode.main", patch))
            for patch in (NO_QUARANTINE, NO_FIRING)
        ]
        cluster.api = cluster.route([cluster.prefill], cluster.decodes).wait_until_ready()
        yield cluster


@pytest.fixture
def drill(cluster, tmp_path):
    def drill(*arguments, api=cluster.api):
        return run("kvrelay", "drill", *arguments, "--url", api.url, "--out", tmp_path, "--json")

    yield drill
    cluster.api.assert_clean()


def failed_checks(result):
    assert result.returncode == 1, result.stderr
    [drill] = json.loads(result.stdout)["drills"]
    return [check["name"] for check in drill["checks"] if not check["passed"]]


def test_live_drills_keep_to_their_targets_and_their_own_requests(cluster, drill):
    def neighbour():
        while not done:
            with api.stream([1], 300, headers={"x-kvrelay-prefer": "decode-2"}) as response:
                outputs.add(tuple(tokens_of(response.iter_lines())))

    api, done, outputs = cluster.api, False, set()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(neighbour)
        names = ["corrupt-transfer", "fail-transfer", "pause-sender"]
        result = drill(*names, "--target", "prefill-0,decode-0", "--force")
        done = True
        running.result()
    assert result.returncode == 0, result.stderr + result.stdout
    assert [each["victims"] for each in json.loads(result.stdout)["drills"]] == [
        ["decode-0"],
        ["prefill-0"],
        ["prefill-0"],
    ]
    assert api.total("decode-0", "quarantined_pages") > 0
    [output] = outputs
    cluster.model.assert_greedy([1], output, 300)


@pytest.mark.slow
def test_a_dry_run_and_a_refusal_touch_nothing(cluster, drill):
    before = cluster.api.workers()
    plan = {step["name"]: step for step in json.loads(drill("--dry-run").stdout)["plan"]}
    assert (plan["kill-decode"]["victims"], "lose-node" in plan) == (["decode-0"], False)
    assert "needs --force" in plan["kill-prefill"]["refused"]
    assert "last prefill worker" in only_error(drill("fail-transfer", "kill-prefill"))
    assert "needs --force" in plan["pause-sender"]["refused"]
    assert "a cluster of its own" in only_error(drill("restart-router"))
    assert "is not one of" in only_error(drill("--target", "decode-7"))
    after = cluster.api.workers()
    assert all(after[name]["totals"] == worker["totals"] for name, worker in before.items())


@pytest.mark.slow
def test_ctrl_c_undoes_a_pause_and_a_forgotten_pause_expires(cluster, tmp_path):
    def is_paused():
        return psutil.Process(cluster.prefill.process.pid).status() == psutil.STATUS_STOPPED

    command = ["drill", "pause-sender", "--force", "--url", cluster.api.url, "--out", tmp_path]
    with Program(BIN / "kvrelay", *command) as program:
        wait_for(is_paused, "the pause")
        program.process.send_signal(signal.SIGINT)
        assert (program.process.wait(60), is_paused()) == (130, False)
    assert json.loads((tmp_path / "report.json").read_text())["interrupted"]
    cluster.api.wait_for_state("prefill-0", "ready")
    cluster.api.arm("prefill-0", "loop", "pause", delay_s=1)
    wait_for(is_paused, "the second pause")
    wait_for(lambda: not is_paused(), "its end", 30)
    cluster.api.assert_clean()


@pytest.mark.slow
def test_a_drill_fails_when_its_fault_does_not_fire(drill):
    result = drill("corrupt-transfer", "--target", "decode-2", "--timeout", 5)
    assert failed_checks(result) == ["land:corrupt fired on decode-2", "the fault fired"]


def test_a_drill_fails_when_quarantine_is_broken(drill):
    result = drill("pause-sender", "--target", "prefill-0,decode-1", "--force")
    assert failed_checks(result) == ["the output equals the reference"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("patch", "name", "check"),
    [
        (NO_FAILOVER, "corrupt-transfer", "every request finished"),
        (FORGETFUL_FAILOVER, "hang-decode", "the output equals the reference"),
        (NEVER_RELEASED, "delay-transfer", "nothing leaked"),
    ],
    ids=["no failover", "a repeated token", "leaked load"],
)
def test_a_drill_fails_when_the_router_is_broken(cluster, drill, patch, name, check):
    with Cluster(cluster.model) as own:
        command = patched("router.main", patch)
        api = own.route([cluster.prefill], cluster.decodes, command=command).wait_until_ready()
        assert check in failed_checks(drill(name, "--timeout", 8, api=api))
