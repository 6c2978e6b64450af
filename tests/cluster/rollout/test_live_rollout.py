"""`kvrelay rollout` on real clusters."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.support.models import Model, random_tokens, swap_tokens
from tests.support.programs import (
    BIN,
    Api,
    Program,
    is_running,
    only_error,
    patched,
    run,
    served,
    tokens_of,
    wait_for,
)

pytestmark = pytest.mark.slow

PROMPT = random_tokens(100, "rollout")
FLAGS = "--device=cpu", "--max-total-tokens=2048", "--max-local-prefill-tokens=0"
FLAGS += ("--hang-timeout=30",)
FLAGS += "--enable-fault-injection", "--drain-timeout=1", "--speculative-algorithm=off"
# Each rank asks for one of Ray's CPUs, which stand in for GPUs. A private Ray has one per rank.
NO_SPARE_CPU = """
import kvrelay.cluster.serve as serve
replace = serve.replace
serve.replace = lambda of, **to: replace(of, **{k: 1 if k == "cpus_per_rank" else v for k, v in to.items()})
"""  # noqa: E501


def roll(api, *arguments):
    return run("kvrelay", "rollout", *arguments, "--url", api.url, timeout=400)


def rollout_of(api):
    return api.http.get("/rollout").json()["rollout"]


def with_nan(model, folder):
    tensors = load_file(model.folder / "model.safetensors", backend="pread")
    tensors["model.norm.weight"][:] = float("nan")
    save_file(tensors, shutil.copytree(model.folder, folder) / "model.safetensors")
    return folder


def outputs_during(api, action):
    """Runs `action` beside a client that must never fail. Returns its result and the outputs."""
    outputs = set()
    with ThreadPoolExecutor(1) as pool:
        acting = pool.submit(action)
        while not wait([acting], timeout=0.2).done:
            response = api.post(PROMPT, 8, n=2, cache_salt=os.urandom(4).hex())
            assert response.status_code == 200, response.text
            first, second = (tuple(each["token_ids"]) for each in response.json()["choices"])
            assert first == second
            outputs.add(first)
    return acting.result(), outputs


@pytest.mark.parametrize("routers", [[], ["--routers=1"]], ids=["one router", "router actors"])
def test_a_rollout_lets_streams_end_outlives_its_client_and_sticks(tiny, tmp_path, routers):
    old = Model(shutil.copytree(tiny().folder, tmp_path / "old"))
    new = tiny(seed=1, num_hidden_layers=2)  # Even config.json may change.
    with served(old.folder, *FLAGS, *routers) as (server, api):
        name = api.http.get("/v1/models").json()["data"][0]["id"]
        old_processes = [psutil.Process(w["pids"][0]) for w in api.workers().values()]
        api.pace("decode-0", 0.25)
        with api.stream(PROMPT, 1500) as response:
            lines = response.iter_lines()
            first = [next(lines)]
            with Program(BIN / "kvrelay", "rollout", new.folder, "--url", api.url) as client:
                client.wait_for_log("starting decode-1")
                client.process.send_signal(signal.SIGINT)
                assert client.process.wait(60) == 130
                assert "The rollout goes on" in client.log
            wait_for(lambda: rollout_of(api)["retiring"] == ["decode-0"], "the retirement", 300)
            assert "is under way" in only_error(roll(api, old.folder))
            assert api.http.post("/scale", json={"decode": 2}).status_code == 409
            new.assert_greedy(PROMPT, api.generate(PROMPT), 8)
            # The stream has now outlasted --drain-timeout. It even outlives its worker's death.
            first += [next(lines) for _ in range(16)]
            old_processes.append(psutil.Process(api.workers()["decode-0"]["pids"][0]))
            old_processes[-1].kill()
            old.assert_greedy(PROMPT, tokens_of([*first, *lines]), 1500)
        result = roll(api, "--wait")
        assert (result.returncode, result.stdout) == (0, f"all 2 workers serve {new.folder}\n")
        assert api.workers().keys() == {"prefill-1", "decode-1"}
        wait_for(lambda: not any(map(is_running, old_processes)), "the old processes to end")

        shutil.rmtree(old.folder)
        if routers:
            family = psutil.Process(server.process.pid).children(recursive=True)
            [router] = [p for p in family if "RouterActor" in " ".join(p.cmdline())]
            router.kill()
            api.http.base_url = api.url = server.wait_for_log(
                r"(?s)restarting router-0.*ready: .* is served at (\S+)/v1"
            )[1]
        os.kill(api.workers()["prefill-1"]["pids"][0], signal.SIGKILL)
        assert run("kvrelay", "scale", "--decode=2", "--url", api.url).returncode == 0
        wait_for(lambda: api.workers()["prefill-1"]["restarts"], "the restart")
        workers = api.workers().values()
        assert len({worker["weights_revision"] for worker in workers}) == 1
        assert [worker["last_error"] for worker in workers] == [None] * 3
        response = api.post(PROMPT, 8, cache_salt="after")
        assert response.headers["x-kvrelay-prefill-worker"] == "prefill-1"
        new.assert_greedy(PROMPT, response.json()["choices"][0]["token_ids"], 8)
        assert api.http.get("/v1/models").json()["data"][0]["id"] == name
        api.assert_clean()


def test_two_workers_with_no_spare_room_survive_a_bad_model_and_take_a_good_one(tiny, tmp_path):
    old, new = tiny(), tiny(seed=1)
    swap_tokens(renumbered := Model(shutil.copytree(new.folder, tmp_path / "tokens")), "a", "z")
    command = [*patched("cli.main", NO_SPARE_CPU), "serve", old.folder, "--port=0", *FLAGS]
    with Program(*command) as server:
        api = Api(server.wait_for_log(r"ready: .* is served at (\S+)/v1")[1])
        old_tokens = tuple(api.generate(PROMPT))
        assert "differs from the served model in the tokenizer" in only_error(
            roll(api, renumbered.folder)
        )
        assert api.workers().keys() == {"prefill-0", "decode-0"}

        result, outputs = outputs_during(api, lambda: roll(api, with_nan(new, tmp_path / "nan")))
        assert "NaN" in only_error(result)
        assert "The old model goes on serving" in only_error(result)
        assert (outputs, api.workers().keys()) == ({old_tokens}, {"prefill-1", "decode-0"})

        result, outputs = outputs_during(api, lambda: roll(api, new.folder))
        assert result.returncode == 0, result.stderr
        steps = [line for line in result.stderr.splitlines() if "start" in line or "stop" in line]
        assert steps == [
            "prefill-1 has stopped",
            "starting decode-2",
            "decode-0 has stopped",
            "starting prefill-2",
        ]
        [new_tokens] = outputs - {old_tokens}
        new.assert_greedy(PROMPT, new_tokens, 8)
        api.assert_clean()
