"""`--autoscale`: the real controller and policy, with a given need and a given clock."""

import asyncio
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest

from kvrelay.cli.commands import serve
from kvrelay.cluster.autoscale.autoscaler import ClusterAutoscaler
from kvrelay.common.config.flags import FlagParser, read_flags
from kvrelay.common.config.settings import AutoscaleSettings, EngineSettings
from kvrelay.common.errors import ConfigError, InvalidRequestError
from kvrelay.router.sizing.need import Need
from tests.support.models import random_tokens
from tests.support.paper_cluster import PaperCluster, PaperWorker, on_paper, until
from tests.support.programs import Api, Program, patched, wait_for

# Lets the policy act within seconds.
IMPATIENT = """
from kvrelay.router.sizing import autoscaler, demand
autoscaler.Patience.__init__.__defaults__ = (2.0, 2.0, 5.0)
demand._AVERAGING_S = 3
"""


class Scaled:
    def __init__(self, cluster, fewest, most):
        self.cluster, self.now_s, self.is_paused = cluster, 0, False
        self.scaler = ClusterAutoscaler(
            cluster.controller, (fewest, most), lambda: self.is_paused, lambda: self.now_s
        )

    async def load(self, prompts, streams, duration_s=300):
        """Keep the need steady for this long, and return the actions that it caused."""
        before = len(self.decisions)
        for _ in range(duration_s // 10):
            self.now_s += 10
            await self.scaler.follow(Need(prompts, streams))
            await self.cluster.all_ready()
        return [decision["action"] for decision in self.decisions[before:]]

    @property
    def decisions(self):
        return self.scaler.describe()["decisions"]


@on_paper(1, 3, gpus=8)
async def test_roles_switch_before_workers_are_added_and_the_bounds_hold(cluster):
    scaled = Scaled(cluster, 2, 6)
    assert await scaled.load(1.2, 2.5) == []
    assert await scaled.load(2.1, 1.8) == ["switch decode-2 to prefill"]
    assert "prompts need 2.1 workers" in scaled.decisions[-1]["reason"]
    assert [action.split()[0] for action in await scaled.load(10, 10)] == ["add", "add"]
    assert "--max-workers is 6" in scaled.decisions[-1]["reason"]
    assert scaled.scaler.describe()["wanted"] == {"prefill": 3, "decode": 3}
    assert cluster.serving() == {"prefill old": 3, "decode old": 3}
    await scaled.load(0, 0)
    await until(lambda: cluster.serving() == {"decode old": 2})
    assert cluster.node_requests == []


@on_paper(0, 2, gpus=8)
async def test_a_load_that_swings_changes_nothing_and_neither_does_a_pause(cluster):
    scaled = Scaled(cluster, 1, 6)
    for _ in range(15):
        assert await scaled.load(0, 5, 10) + await scaled.load(0, 0.1, 30) == []
    scaled.is_paused = True
    assert await scaled.load(0, 2.5) == []
    scaled.is_paused = False
    assert await scaled.load(0, 2.5, 10) == ["add decode-2"]


@on_paper(0, 3, gpus=3)
async def test_without_room_it_asks_ray_once_and_makes_the_best_of_its_workers(cluster):
    scaled = Scaled(cluster, 1, 8)
    actions = await scaled.load(5.9, 2)
    assert actions[0].startswith("ask Ray for nodes for")
    assert "switch decode-2 to prefill" in actions
    assert await scaled.load(5.9, 2) == []
    num_more = int(scaled.decisions[-1]["action"].split()[5])
    assert cluster.node_requests[-1] == [{"CPU": 1, "GPU": 1}] * (3 + num_more)
    assert cluster.serving() == {"prefill old": 2, "decode old": 1}
    cluster.add_node(gpus=5)
    await scaled.load(5.9, 2)
    assert (len(cluster.running), cluster.node_requests[-1]) == (8, [])


@on_paper(0, 3, gpus=3)
async def test_a_worker_that_refuses_to_switch_is_passed_over(cluster):
    cluster.running["decode-2"].refuses_switch = True
    assert await Scaled(cluster, 3, 3).load(1.6, 1) == [
        "switch decode-2 to prefill",
        "leave decode-2 a decode worker",
        "switch decode-1 to prefill",
    ]


def refuse_all_switches():
    return mock.patch.object(
        PaperWorker, "switch_role", side_effect=InvalidRequestError("it will not")
    )


@on_paper(1, 1, gpus=8)
async def test_a_cluster_in_which_no_worker_can_switch_still_grows_and_shrinks(cluster):
    scaled = Scaled(cluster, 1, 4)
    with refuse_all_switches():
        await scaled.load(0.1, 3.5, 100)
        assert cluster.serving() == {"prefill old": 1, "decode old": 3}
        await scaled.load(0.1, 3.5)
        assert cluster.serving() == {"decode old": 4}
        await scaled.load(1.5, 0.4, 600)
        assert cluster.serving() == {"prefill old": 1, "decode old": 1}


@on_paper(1, 1, gpus=8)
async def test_a_prefill_worker_that_stays_down_does_not_stop_the_cluster_from_growing(cluster):
    cluster.fail_starts(lambda worker_id, _: worker_id == "prefill-0")
    cluster.running["prefill-0"].ended.set_result("it crashed")
    await until(lambda: "prefill-0" not in cluster.running)
    scaled = Scaled(cluster, 1, 4)
    for scaled.now_s in (0, 10):
        await scaled.scaler.follow(Need(0.1, 3.5))
    assert [decision["action"] for decision in scaled.decisions] == ["add decode-1"]


@on_paper(2, 1, gpus=8)
async def test_hisparse_workers_always_keep_a_prefill_worker(cluster):
    plans = cluster.controller.plans
    plans["decode"] = replace(plans["decode"], engine=EngineSettings(enable_hisparse=True))
    scaled = Scaled(cluster, 1, 4)
    with refuse_all_switches():
        await scaled.load(0, 0)
        assert cluster.serving() == {"prefill old": 1, "decode old": 1}
        await scaled.load(0, 20, 600)
        assert cluster.serving() == {"prefill old": 1, "decode old": 3}


@on_paper(0, 1, gpus=8)
async def test_an_error_from_ray_only_pauses_the_autoscaler(cluster):
    scaled = Scaled(cluster, 1, 2)
    with mock.patch.object(cluster.controller.placer, "refresh", side_effect=OSError("no Ray")):
        assert await scaled.load(0, 2, 30) == ["pause for 60 s"]
    assert await scaled.load(0, 2) == ["add decode-1"]


def test_on_dedicated_nodes_a_worker_is_replaced_only_once_its_successor_has_a_node():
    async def check():
        cluster = PaperCluster()
        for marks in ({}, {"prefill": 1}, {"decode": 1}, {"decode": 1}, {"decode": 1}):
            cluster.add_node(1, **marks)
        async with cluster.serve(1, 3):
            scaled = Scaled(cluster, 4, 4)
            assert await scaled.load(0, 0) == []
            assert await scaled.load(2, 1.9) == ["ask Ray for nodes for 1 more prefill worker(s)"]
            [bundles] = cluster.node_requests
            assert bundles[-1] == {"CPU": 1, "GPU": 1, "kvrelay-prefill": 1}
            scaled.scaler.stop()
            assert cluster.node_requests[-1] == []
            cluster.add_node(1, prefill=1)
            assert await scaled.load(2, 1.9) == ["remove decode-2", "add prefill-1"]
            assert cluster.serving() == {"prefill old": 2, "decode old": 2}

    asyncio.run(check())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--autoscale --min-workers 4", (1, 3)),
        ("--autoscale --max-workers 1", (0, 1)),
        ("--autoscale --decode 2 --max-workers 8", (1, 2)),
        ("--max-workers 4", "need --autoscale"),
        ("--autoscale --min-workers 3 --max-workers 2", "is more than --max-workers 2"),
        ("--autoscale --prefill 2 --max-workers 2", "are more than --max-workers 2"),
    ],
)
def test_the_cluster_starts_within_its_bounds(flags, expected):
    serve.add_arguments(parser := FlagParser())
    args = parser.parse_args(["model", *flags.split()])
    if isinstance(expected, str):
        with pytest.raises(ConfigError, match=expected):
            serve.starting_counts(args, read_flags(args, AutoscaleSettings))
    else:
        assert (
            tuple(serve.starting_counts(args, read_flags(args, AutoscaleSettings)).values())
            == expected
        )


@pytest.mark.slow
def test_a_real_cluster_grows_under_load_shrinks_after_it_and_says_why(tiny):
    def client(seed):
        while not is_done:
            prompt = random_tokens(1500, seed)
            assert len(api.generate(prompt, 200, cache_salt=os.urandom(4).hex())) == 200

    def actions():
        return [
            each["action"] for each in api.http.get("/cluster").json()["autoscale"]["decisions"]
        ]

    def wanted():
        gauge = r"^kvrelay_wanted_workers\{.*\} (\S+)"
        return sum(map(float, re.findall(gauge, api.http.get("/metrics").text, re.MULTILINE)))

    flags = "--port=0 --device=cpu --max-total-tokens=8192 --prefill=0 --autoscale --max-workers=2"
    with Program(*patched("cli.main", IMPATIENT), "serve", tiny().folder, *flags.split()) as server:
        api, is_done = Api(server.wait_for_log(r"ready: .* is served at (\S+)/v1")[1]), False
        wait_for(lambda: wanted() == 1, "the gauge of an idle cluster", interval_s=0.5)
        with ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(client, seed) for seed in range(8)]
            try:
                server.wait_for_log(r"autoscale: add \w+-\d: prompts need")
                wait_for(lambda: wanted() > 1, "the gauge to rise", interval_s=0.5)
                server.wait_for_log(r"(prefill-0|decode-1) is ready")
            finally:
                is_done = True
        for each in clients:
            each.result()
        wait_for(lambda: len(api.workers()) == 1, "a worker to leave", interval_s=0.5)
        assert (actions()[0].split()[0], actions()[-1].split()[0]) == ("add", "remove")
        api.assert_clean()
