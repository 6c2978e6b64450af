"""`kvrelay role` on real workers: what a switch keeps, what it refuses, and who follows it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.model.source import open_model
from tests.support.models import Model, random_tokens, retrained, swap_tokens
from tests.support.pair import need_backend
from tests.support.programs import (
    Cluster,
    only_error,
    patched,
    run,
    served,
    state_of,
    tokens_of,
    wait_for,
)

SETTINGS = {"max_local_prefill_tokens": 0, "enable_fault_injection": True}
FLUSHING_SWITCH = """
from kvrelay.worker.core import WorkerCore
switch_role = WorkerCore.switch_role
def flush_and_switch(core, *arguments):
    core.between_steps(core.flush_cache)
    return switch_role(core, *arguments)
WorkerCore.switch_role = flush_and_switch
"""


def switch(api, worker, role):
    return api.http.post(f"/workers/{worker}/role", json={"role": role})


def refusal(api, worker, role):
    response = switch(api, worker, role)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def roles(api):
    return {name: (worker["role"], worker["state"]) for name, worker in api.workers().items()}


def swap(api, prefill, decode):
    switch(api, prefill, "decode").raise_for_status()
    switch(api, decode, "prefill").raise_for_status()


def assert_hands_off(api, model, decode, seed):
    """A new prompt's KV reaches `decode`, whose tokens are right."""
    before, prompt = sum(api.total(decode, "received_tokens").values()), random_tokens(70, seed)
    model.assert_greedy(prompt, api.generate(prompt, 8), 8)
    assert sum(api.total(decode, "received_tokens").values()) - before == 69


def swap_amid_streams(api, prefill, decode, bodies, length=60):
    """Returns the tokens of streams that begin on `decode`, and end on the old `prefill`."""

    def stream(body):
        with api.stream(max_tokens=length, **body) as response:
            lines = response.iter_lines()
            begun.append(first := next(lines))
            return tokens_of([first, *lines])

    begun, failovers = [], api.failovers()
    api.pace(decode, 0.2)
    with ThreadPoolExecutor(len(bodies)) as pool:
        outputs = pool.map(stream, bodies)
        wait_for(lambda: len(begun) == len(bodies), "the first tokens")
        swap(api, prefill, decode)
        api.clear_faults(decode)
        outputs = list(outputs)
    assert api.failovers() - failovers >= len(bodies)
    return outputs


def test_two_workers_swap_roles_amid_streams_and_keep_their_processes_and_caches(tiny):
    with Cluster(model := tiny(), **SETTINGS) as cluster:
        api = cluster.split()
        identities = {name: (w["pids"], w["incarnation"]) for name, w in api.workers().items()}
        assert "last decode worker" in refusal(api, "decode-0", "prefill")
        assert switch(api, "decode-0", "decode").status_code == 200
        assert "role" in refusal(api, "decode-0", "router")
        assert switch(api, "decode-7", "prefill").status_code == 404

        bodies = [
            {"prompt": random_tokens(40, 0)},
            {"prompt": random_tokens(90, 1), "temperature": 1, "seed": 5, "presence_penalty": 1},
            {"prompt": random_tokens(50, 2), "structured_outputs": {"regex": "[a-m]{500}"}},
        ]
        expected = [api.generate(max_tokens=60, **body) for body in bodies]
        assert set(bytes(token + 33 for token in expected[2])) <= set(b"abcdefghijklm")
        api.generate(cached := random_tokens(65, 3))
        api.assert_clean()
        assert swap_amid_streams(api, "prefill-0", "decode-0", bodies) == expected

        assert roles(api) == {"prefill-0": ("decode", "ready"), "decode-0": ("prefill", "ready")}
        assert {n: (w["pids"], w["incarnation"]) for n, w in api.workers().items()} == identities
        assert api.overlaps(cached) == {"prefill-0": 64, "decode-0": 64}
        assert api.post(cached).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
        assert_hands_off(api, model, "prefill-0", 4)
        assert list(api.total("prefill-0", "received_tokens")) == list(
            api.total("decode-0", "received_tokens")
        )

        swap(api, "decode-0", "prefill-0")
        assert_hands_off(api, model, "decode-0", 5)
        api.assert_clean()


@pytest.mark.slow
def test_other_routers_follow_a_switch_and_a_restart_but_report_a_wrong_flag(tiny):
    with Cluster(model := tiny(), **SETTINGS) as cluster:
        first = cluster.split()
        prefill, decode = cluster.prefill, cluster.decode
        second = cluster.route([prefill], [decode]).wait_until_ready()
        mistaken = cluster.route([decode], [prefill])
        mistaken.wait_for_state("prefill-0", "unreachable")
        assert "is a decode worker" in mistaken.workers()["prefill-0"]["last_error"]

        for worker, role in (("prefill-0", "decode"), (decode.address, "prefill")):
            result = run("kvrelay", "role", worker, role, "--url", first.url)
            assert f"is a {role} worker, and is ready" in result.stdout, result.stderr
        assert "last decode" in only_error(
            run("kvrelay", "role", "prefill-0", "prefill", "--url", second.url)
        )
        late = cluster.route([prefill], [decode]).wait_until_ready()
        assert_hands_off(late, model, "prefill-0", 0)

        # A worker that restarts itself keeps the role to which it has switched.
        first.arm("prefill-0", "loop", "restart")
        wait_for(lambda: first.workers()["prefill-0"]["restarts"], "the restart")
        for seed, api in enumerate((first, second, late), 1):
            api.wait_for_state("prefill-0", "ready")
            assert roles(api)["prefill-0"] == ("decode", "ready")
            assert_hands_off(api, model, "prefill-0", seed)
        assert state_of(prefill).started_as == "prefill"


@pytest.mark.slow
def test_a_refused_switch_leaves_the_worker_serving_and_a_later_one_works(tiny, tmp_path):
    model = tiny()
    copy = Model(shutil.copytree(model.folder, tmp_path / "copy"))
    other = Model(shutil.copytree(model.folder, tmp_path / "other"))
    swap_tokens(other, "a", "b")
    assert not open_model(ModelSettings(str(model.folder))).config.tied_embeddings
    with Cluster(model, **SETTINGS) as cluster:
        prefills = [
            cluster.worker("prefill", model=copy),
            cluster.worker("prefill", model=other),
            cluster.worker("prefill", enable_hisparse=True),
        ]
        api = cluster.route(prefills, [cluster.worker("decode")]).wait_until_ready()
        before, weights = roles(api), copy.folder / "model.safetensors"
        assert "its tokenizer.json has the vocabulary" in refusal(api, "prefill-1", "decode")
        assert "--enable-hisparse" in refusal(api, "prefill-2", "decode")
        shutil.copy(retrained(model, tmp_path / "new").folder / weights.name, weights)
        assert "the weights there have changed" in refusal(api, "prefill-0", "decode")
        weights.unlink()
        assert "cannot switch to decode" in refusal(api, "prefill-0", "decode")
        assert roles(api) == before
        prompt, named = random_tokens(70, 0), {"x-kvrelay-prefer": "prefill-0"}
        model.assert_greedy(prompt, api.generate(prompt, headers=named), 8)
        assert api.total("prefill-0", "prefill_tokens") == 69

        shutil.copy(model.folder / weights.name, weights)
        swap(api, "prefill-0", "decode-0")
        assert_hands_off(api, model, "prefill-0", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "backend", "prefill", "decode"),
    [
        ("llama", "shm", {"tp_size": 2}, {"pp_size": 2}),
        ("llama", "tcp", {"pp_size": 2}, {"overlap_schedule": "on"}),
        ("gemma3_text", "mooncake", {}, {}),
        ("granitemoehybrid", "nixl", {}, {}),
    ],
    ids=["tp and pp", "pp and overlap", "windows", "mamba"],
)
def test_streams_survive_a_swap_and_its_reverse(tiny, family, backend, prefill, decode):
    need_backend(backend)
    with Cluster(model := tiny(family), transfer_backend=backend, **SETTINGS) as cluster:
        workers = [cluster.worker("prefill", **prefill)], [cluster.worker("decode", **decode)]
        api, names = cluster.route(*workers).wait_until_ready(), ["prefill-0", "decode-0"]
        for seed in range(2):
            bodies = [{"prompt": random_tokens(length, seed)} for length in (20, 100, 150)]
            for body, output in zip(bodies, swap_amid_streams(api, *names, bodies), strict=True):
                model.assert_greedy(body["prompt"], output, 60)
            assert_hands_off(api, model, names[0], seed)
            api.assert_clean()
            names.reverse()


def failed_checks_of_drill(api, folder):
    arguments = ["switch-roles", "--url", api.url, "--out", folder, "--json"]
    result = run("kvrelay", "drill", *arguments, timeout=600)
    assert result.stdout, result.stderr
    [drill] = json.loads(result.stdout)["drills"]
    assert roles(api) == {"prefill-0": ("prefill", "ready"), "decode-0": ("decode", "ready")}
    return [check["name"] for check in drill["checks"] if not check["passed"]]


@pytest.mark.slow
def test_the_drill_passes_on_role_binaries(tiny, tmp_path):
    with Cluster(tiny(), **SETTINGS) as cluster:
        assert not failed_checks_of_drill(cluster.split(), tmp_path)


@pytest.mark.slow
def test_the_drill_fails_if_a_switch_loses_the_cache(tiny, tmp_path):
    with Cluster(tiny(), **SETTINGS) as cluster:
        api = cluster.split(command=patched("decode.main", FLUSHING_SWITCH))
        assert failed_checks_of_drill(api, tmp_path) in (
            ["it kept its credit"],
            ["it kept its cache"],
        )


@pytest.mark.slow
def test_the_drill_passes_under_ray_and_a_switched_worker_restarts_in_its_new_role(tiny, tmp_path):
    flags = ["--enable-fault-injection", "--max-total-tokens", 4096, "--device", "cpu"]
    with served(tiny().folder, *flags) as (_, api):
        assert not failed_checks_of_drill(api, tmp_path)
        swap(api, "prefill-0", "decode-0")
        api.arm("prefill-0", "loop", "kill")
        wait_for(lambda: api.workers()["prefill-0"]["restarts"], "the restart", 300)
        assert roles(api)["prefill-0"] == ("decode", "ready")
        tiny().assert_greedy(prompt := random_tokens(70, 0), api.generate(prompt), 8)
