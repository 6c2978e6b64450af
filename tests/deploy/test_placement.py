"""The placer on nodes that we do not have. `test_ray_job.py` has real ones."""

import asyncio
import re
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml

from kvrelay.cli.commands import serve
from kvrelay.common.config.flags import FlagParser, read_flags, resolve_model_argument
from kvrelay.common.config.settings import (
    ClusterSettings,
    EngineSettings,
    ModelSettings,
    RouterPlan,
    WorkerPlan,
    WorkerSettings,
)
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import ModelSource
from kvrelay.router.workers.registry import WorkerRegistry
from tests.support.programs import ROOT

MODEL = ModelSettings("some/model")


@pytest.fixture
def ray(monkeypatch):
    from kvrelay.cluster import placement

    def add(name, gpus=0, **roles):
        nodes.append(placement.RayNode(name, name, 64, gpus, name == "head", roles))

    def placer(multi_node=True, **source):
        source = ModelSource("m", ROOT, None, 0, **source)
        return placement.NodePlacer(source, ClusterSettings(multi_node))

    nodes = []
    monkeypatch.setattr(placement, "live_nodes", lambda: list(nodes))
    context = SimpleNamespace(get_node_id=lambda: "head")
    monkeypatch.setattr(placement.ray, "get_runtime_context", lambda: context)
    return SimpleNamespace(nodes=nodes, add=add, placer=placer)


@pytest.mark.parametrize(("example", "others"), [("gpu-node", ""), ("multi-node", "ab")])
def test_the_examples_fill_the_gpus_that_they_speak_of(ray, example, others):
    from kvrelay.cluster.controller import ClusterController

    for name in ("head", *others):
        ray.add(name, gpus=8)
    serve.add_arguments(parser := FlagParser())
    resolve_model_argument(
        args := parser.parse_args([f"--config={ROOT}/deploy/ray/{example}.yaml"])
    )
    counts, asked = {"prefill": args.prefill, "decode": args.decode}, []
    plans = [WorkerPlan(role, MODEL, read_flags(args, EngineSettings, role)) for role in counts]

    def group(name, bundles):
        asked.append(bundles.count * bundles.gpus)
        return SimpleNamespace(start=lambda plan: asyncio.Event().wait())

    async def start():
        controller = ClusterController(plans, WorkerRegistry("m", 3, 3), ray.placer(), 60)
        with suppress(TimeoutError):
            await asyncio.wait_for(controller.run(counts), 0.5)

    with mock.patch("kvrelay.cluster.worker_supervisor.WorkerActors", group):
        asyncio.run(start())
    assert sum(asked) == 8 * len(ray.nodes)


@pytest.mark.parametrize(
    "example", sorted([*ROOT.glob("deploy/ray/*.yaml"), *ROOT.glob("deploy/helm/*.yaml")])
)
def test_no_example_opens_the_kv_to_the_network(example):
    settings = yaml.safe_dump(yaml.safe_load(example.read_text()))  # Without the comments.
    assert not re.findall("nixl|mooncake|trusted-network|allow-insecure", settings)


def test_a_workers_ranks_span_nodes_only_on_a_trusted_network(ray):
    def node_of(tp_size, **flags):
        engine, placer = EngineSettings(device="cuda", tp_size=tp_size), ray.placer()
        placer.place("one", WorkerPlan("decode", MODEL, engine, WorkerSettings(**flags)))
        plan, bundles = placer.fit("one", 0)
        assert plan.spans_nodes == (bundles.node is None)
        return bundles.node

    for name in ("head", "a"):
        ray.add(name, gpus=2)
    assert node_of(2) == "head"
    with pytest.raises(ConfigError, match=r"4 ranks.*unencrypted.*--trusted-network"):
        node_of(4)
    assert node_of(4, trusted_network=True) is None


@pytest.mark.parametrize("role", ["router", "decode"])
def test_a_role_with_nodes_of_its_own_waits_for_a_lost_ones_successor(ray, role):
    def start(name):
        asyncio.run(placer.refresh())
        if role == "router":
            node, plan = placer.place_router(name, RouterPlan(MODEL))
            assert plan.http.port == 8000
            return node.id
        placer.place(name, WorkerPlan(role, MODEL))
        return placer.fit(name, 0)[1].node

    ray.add("head")
    for name in "ab":
        ray.add(name, **{role: 1})
    placer = ray.placer()
    assert [start("one"), start("two")] == ["a", "b"]
    for name in ("two", "one"):
        ray.nodes.pop()
        with pytest.raises(ConfigError, match=f"any kvrelay-{role} left"):
            start(name)
    ray.add("c", **{role: 1})
    assert start("two") == "c"


@pytest.mark.parametrize(
    ("multi_node", "commit", "expected"),
    [
        (True, "c0ffee", ModelSettings(MODEL.model, revision="c0ffee")),
        (True, None, ModelSettings("/models/m.gguf")),
        (False, "c0ffee", ModelSettings("/models/m.gguf")),
    ],
)
def test_actors_open_the_drivers_gguf_file_or_its_commit(ray, multi_node, commit, expected):
    ray.add("head")
    gguf = SimpleNamespace(files=[SimpleNamespace(path="/models/m.gguf")])
    asyncio.run((placer := ray.placer(multi_node, commit=commit, gguf=gguf)).refresh())
    assert placer.place_router("router-0", RouterPlan(MODEL))[1].model == expected
