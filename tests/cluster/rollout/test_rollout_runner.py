"""Rollouts by the real controller, on GPUs that we do not have."""

import asyncio
from dataclasses import replace
from unittest import mock

import pytest

from kvrelay.cluster import router_supervisor
from kvrelay.cluster.placement import NoRoomError
from kvrelay.cluster.rollout import replacement
from kvrelay.common.config.kv_events import KVEventsConfig
from kvrelay.common.config.settings import WorkerSettings
from kvrelay.router.api.controller_routes import RolloutBody
from kvrelay.router.api.errors import HttpError
from kvrelay.router.workers import registry
from kvrelay.router.workers.role_switch import switch_role
from tests.support.paper_cluster import PaperCluster, on_paper, until


async def hold_at(cluster, worker_id, **fields):
    """Start a rollout, and wait until it is held up by a stream on this old worker."""
    (worker := cluster.registry.find(worker_id)).load.num_requests = 1
    await cluster.plane.start_rollout(RolloutBody(model="new", **fields))
    await until(lambda: cluster.rollout["retiring"] == [worker_id])
    return worker


@on_paper(1, 2, gpus=8)
async def test_with_spare_gpus_new_workers_come_first_and_get_full_shares_of_the_host(cluster):
    rollout = await cluster.roll_out("new")
    assert (rollout["state"], rollout["replaced"], rollout["total"]) == ("done", 3, 3)
    assert " ".join(cluster.history) == (
        "+decode-2 +prefill-1 -decode-0 -prefill-0 +decode-3 -decode-1"
    )
    assert {worker.plan.colocated_ranks.on_host for worker in cluster.running.values()} == {3}
    assert cluster.controller.placer.router_model.model == "new"


@pytest.mark.parametrize(("gpus", "surge"), [(2, True), (1, True), (8, False)])
def test_without_room_the_new_decode_worker_takes_the_prefill_workers_place(gpus, surge):
    @on_paper(1, 1, gpus=gpus)
    async def check(cluster):
        shares = [worker.resources.gpus for worker in cluster.running.values()]
        assert (await cluster.roll_out("new", surge=surge))["state"] == "done"
        assert cluster.history == ["-prefill-0", "+decode-1", "-decode-0", "+prefill-1"]
        assert [worker.resources.gpus for worker in cluster.running.values()] == shares

    check()


@on_paper(0, 2, gpus=8)
async def test_new_workers_reuse_the_kv_event_ports_of_workers_that_have_gone(cluster):
    plans, events = cluster.controller.plans, KVEventsConfig(endpoint=("127.0.0.1", 5557))
    plans["decode"] = replace(plans["decode"], worker=WorkerSettings(kv_events_config=events))
    for _ in range(3):
        await cluster.roll_out("new")
        ports = {w.plan.worker.kv_events_config.endpoint[1] for w in cluster.running.values()}
        assert len(ports) == 2
        assert ports < {5557, 5558, 5559}


@on_paper(0, 1, gpus=1)
async def test_one_worker_with_no_spare_gpu_is_left_alone(cluster):
    assert "no room for a new decode worker" in (await cluster.roll_out("new"))["error"]
    assert cluster.history == []


def test_a_worker_is_not_stopped_if_its_node_would_not_take_the_new_one():
    async def check():
        cluster = PaperCluster()
        for marks in ({}, {"prefill": 1}, {"decode": 1}):
            cluster.add_node(1, **marks)
        async with cluster.serve(1, 1):
            assert "no room for a new decode worker" in (await cluster.roll_out("new"))["error"]
            assert cluster.serving() == {"prefill old": 1, "decode old": 1}
            assert cluster.history == []

    asyncio.run(check())


@on_paper(0, 2, gpus=8)
async def test_if_other_jobs_hold_the_spare_gpus_old_workers_stop_first(cluster):
    cluster.fail_starts(lambda *_: len(cluster.running) == 2, NoRoomError)
    assert (await cluster.roll_out("new"))["state"] == "done"
    assert cluster.history == ["-decode-0", "+decode-3", "-decode-1", "+decode-4"]


@pytest.mark.parametrize("gpus", [4, 8])
@pytest.mark.parametrize("broken", ["decode-2", "prefill-3"])
def test_a_failure_at_any_point_brings_the_old_model_back(gpus, broken):
    @on_paper(2, 2, gpus=gpus)
    async def check(cluster):
        cluster.fail_starts(lambda worker_id, _: worker_id == broken)
        rollout = await cluster.roll_out("new")
        assert rollout["error"] == (
            f"{broken} could not start: it is broken. The old model goes on serving."
        )
        await cluster.plane.scale("decode", 3 if gpus > 4 else 2)
        await cluster.all_ready()
        assert cluster.serving() == {"prefill old": 2, "decode old": 3 if gpus > 4 else 2}
        assert len(cluster.registry.workers) == len(cluster.running)

    check()


@on_paper(1, 1, gpus=2)
async def test_if_going_back_fails_too_the_missing_worker_keeps_being_tried(cluster):
    cluster.fail_starts(lambda *_: True)
    assert "Rolling back failed too" in (await cluster.roll_out("new"))["error"]
    cluster.fail_starts(lambda *_: False)
    await until(lambda: cluster.serving() == {"prefill old": 1, "decode old": 1})


@on_paper(0, 2, gpus=8)
async def test_files_that_change_midway_stop_the_rollout_and_are_not_loaded_again(cluster):
    cluster.before_start = lambda worker_id, _: cluster.files.update(old=f"as of {worker_id}")
    error = (await cluster.roll_out())["error"]
    assert "files have changed during the rollout" in error
    assert "1 new worker(s) remain" in error
    assert cluster.serving() == {"decode old": 1, "decode as of decode-2": 1}


@on_paper(1, 2, gpus=8)
async def test_a_rollout_waits_for_streams_excludes_others_and_can_be_cancelled(cluster):
    busy = await hold_at(cluster, "decode-1")
    assert busy not in cluster.registry.pairing.decodes
    for call in (cluster.plane.scale("decode", 1), cluster.plane.start_rollout(RolloutBody())):
        with pytest.raises(HttpError, match="a rollout to new is under way"):
            await call
    await cluster.plane.cancel_rollout()
    assert "it was cancelled" in (await cluster.rollout_ended())["error"]
    assert cluster.serving() == {"prefill old": 1, "decode old": 2}
    assert busy in cluster.registry.pairing.decodes
    with pytest.raises(HttpError, match="no rollout is under way"):
        await cluster.plane.cancel_rollout()


@on_paper(0, 1, gpus=8)
async def test_a_stream_that_never_ends_holds_the_rollout_only_until_the_timeout(cluster):
    cluster.registry.find("decode-0").load.num_requests = 1
    rollout = await cluster.roll_out("new", stream_timeout_s=0)
    assert "decode-0 still has requests after 0 s" in [each["text"] for each in rollout["events"]]
    assert cluster.serving() == {"decode new": 1}


@on_paper(1, 2, gpus=8)
async def test_a_worker_that_dies_during_a_rollout_restarts_with_its_own_model(cluster):
    busy = await hold_at(cluster, "decode-0")
    for name in ("decode-1", "decode-2"):
        cluster.running[name].ended.set_result("it was killed")
        await until(lambda: cluster.registry.find(name).num_restarts)  # noqa: B023
    assert [cluster.running[name].weights for name in ("decode-1", "decode-2")] == ["old", "new"]
    busy.load.num_requests = 0
    assert (await cluster.rollout_ended())["state"] == "done"


def test_a_restarted_old_worker_stays_until_every_router_could_have_sent_it_a_waiting_stream():
    # One sync tells a router the worker's address, and another reports the router's stream.
    slowest_router_s = registry._POLL_INTERVAL_S + 2 * router_supervisor._SYNC_INTERVAL_S
    assert slowest_router_s < replacement._QUIET_POLLS * replacement._POLL_S


@on_paper(0, 1, gpus=8)
async def test_a_new_worker_that_stays_down_leaves_the_requests_to_the_old_one(cluster):
    busy = await hold_at(cluster, "decode-0")
    cluster.fail_starts(lambda *_: True)
    with mock.patch("kvrelay.cluster.rollout.replacement._RECOVERY_TIMEOUT_S", 0.1):
        cluster.running["decode-1"].ended.set_result("it crashed")
        await until(lambda: cluster.registry.pairing.decodes == [busy])
        busy.load.num_requests = 0
        assert "decode-1 went down" in (await cluster.rollout_ended())["error"]
    assert cluster.serving() == {"decode old": 1}
    assert "-decode-0" not in cluster.history


@on_paper(2, 2, gpus=8)
async def test_a_switched_worker_restarts_scales_and_is_replaced_in_its_new_role(cluster):
    await switch_role(cluster.registry, switched := cluster.registry.find("prefill-0"), "decode")
    cluster.running["prefill-0"].ended.set_result("it was killed")
    await until(lambda: switched.num_restarts)
    await cluster.plane.scale("decode", 3)
    await cluster.all_ready()
    assert cluster.serving() == {"prefill old": 1, "decode old": 3}
    busy = await hold_at(cluster, "decode-0")
    await switch_role(cluster.registry, cluster.registry.find("decode-1"), "prefill")
    busy.load.num_requests = 0
    await cluster.rollout_ended()
    assert cluster.serving() == {"prefill new": 2, "decode new": 2}
