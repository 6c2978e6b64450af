"""`ray job submit` on a head and a second node. The tests go in order, on one job."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from types import SimpleNamespace

import httpx
import psutil
import pytest

from tests.support.models import random_tokens
from tests.support.programs import (
    BIN,
    Api,
    Program,
    environment,
    is_running,
    only_error,
    run,
    tokens_of,
    wait_for,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ray():
    with Program(sys.executable, "-m", "tests.support.ray_cluster") as program:
        told = json.loads(program.wait_for_log(r"cluster (\{.*\})\n")[1])
        head, second = map(psutil.Process, told["raylets"])

        def job(*arguments):
            return run("ray", "job", *arguments, env=environment(**told["env"]), timeout=240)

        def ours():
            family = psutil.Process(program.process.pid).children(recursive=True)
            named = re.compile("RankActor|RouterActor|bin/kvrelay")
            return [p for p in filter(is_running, family) if named.search(title_of(p))]

        yield SimpleNamespace(env=told["env"], head=head, second=second, job=job, ours=ours)


def title_of(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


@pytest.fixture(scope="module")
def serving(ray, tiny, tmp_path_factory):
    config = tmp_path_factory.mktemp("job") / "kvrelay.yaml"
    keys = {"model": tiny().folder, "port": 0, "routers": 2, "device": "cpu", "threads": 1}
    keys |= {"multi-node": True, "enable-fault-injection": True, "max-total-tokens": 4096}
    config.write_text("".join(f"{key}: {value}\n" for key, value in keys.items()))
    command = ["job", "submit", "--submission-id", "serving", "--", "kvrelay", "serve"]
    with Program(BIN / "ray", *command, "--config", config, env=ray.env) as submit:
        submit.apis = [Api(router_url(submit, number)) for number in range(2)]
        yield submit


def router_url(submit, number, life=0):
    pattern = rf"router-{number} INFO ready: .* is served at (\S+)/v1"
    return submit.wait_for_log(rf"(?:{pattern}(?s:.*?)){{{life + 1}}}")[1]


def test_prefill_and_decode_serve_from_different_nodes_behind_routers_off_the_head(
    ray, serving, tiny
):
    for number, api in enumerate(serving.apis):
        prompt = random_tokens(300, number)
        tiny().assert_greedy(prompt, api.generate(prompt), 8)
    workers = api.workers()
    assert sum(workers["decode-0"]["totals"]["received_tokens"].values()) == 598
    assert {psutil.Process(w["pids"][0]).parent() for w in workers.values()} == {
        ray.head,
        ray.second,
    }
    assert [p.parent() for p in ray.ours() if "RouterActor" in title_of(p)] == [ray.second] * 2


def test_ranks_and_routers_run_at_the_priority_of_ray_itself(ray, serving):
    actors = [process for process in ray.ours() if "Actor" in title_of(process)]
    assert [actor.nice() for actor in actors] == [ray.head.nice()] * 4


def test_scaling_up_and_down_under_load_loses_no_request(ray, serving, tiny):
    def client(api):
        while not done:
            reply = api.post(prompt := random_tokens(80, next(seeds)), 40)
            replies.append((prompt, reply))

    def served_by():
        roles = ("prefill", "decode")
        return {r.headers.get(f"x-kvrelay-{role}-worker") for _, r in replies for role in roles}

    done, replies, seeds, (one, other) = False, [], count(), serving.apis
    for worker in ("prefill-0", "decode-0"):
        one.pace(worker, 0.02)
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, api) for api in serving.apis * 2]
        try:
            grown = run("kvrelay", "scale", "--url", one.url, "--prefill", 2, "--decode", 2)
            assert grown.stdout == "2 prefill and 2 decode workers\n", grown.stderr
            one.pace("decode-1", 0.02)
            wait_for(lambda: len(served_by() - {None}) == 4, "all four to serve")
            shrunk = run("kvrelay", "scale", "--url", other.url, "--prefill", 1, "--decode", 1)
            assert shrunk.stdout == "1 prefill and 1 decode workers\n", shrunk.stderr
            wait_for(lambda: sum("RankActor" in title_of(p) for p in ray.ours()) == 2, "two to end")
        finally:
            done = True
        assert [each.result() for each in clients] == [None] * 4
    one.clear_faults("prefill-0", "decode-0")
    assert ({r.status_code for _, r in replies}, one.failovers(), other.failovers()) == (
        {200},
        0,
        0,
    )
    for prompt, reply in replies[:: len(replies) // 20 + 1]:
        tiny().assert_greedy(prompt, reply.json()["choices"][0]["token_ids"], 40)


def test_a_dead_router_comes_back_while_the_other_serves(ray, serving):
    port = serving.apis[0].http.base_url.port
    [victim] = [p for p in ray.ours() if port in [c.laddr.port for c in p.net_connections()]]
    victim.kill()
    assert len(serving.apis[1].generate([1])) == 8
    serving.apis[0] = Api(router_url(serving, 0, life=1))
    assert list(serving.apis[0].workers()) == ["prefill-0", "decode-0"]


def test_a_drill_runs_as_a_job(ray, serving, tmp_path):
    drill = [
        "kvrelay",
        "drill",
        "corrupt-transfer",
        "--url",
        serving.apis[0].url,
        "--out",
        tmp_path,
    ]
    assert ray.job("submit", "--", *drill).returncode == 0
    assert json.loads((tmp_path / "report.json").read_text())["passed"]


def test_stopping_the_job_waits_for_a_stream_and_then_leaves_nothing(ray, serving, tiny):
    def is_draining():
        try:
            serving.apis[0].http.get("/health")
        except httpx.TransportError:
            return True
        return False

    assert len(ray.ours()) >= 5
    serving.apis[1].pace("decode-0", 0.1)
    with ThreadPoolExecutor() as pool:
        with serving.apis[1].stream([1], 2000) as response:
            stopping = pool.submit(ray.job, "stop", "serving")
            lines, tokens = filter(None, response.iter_lines()), []
            while not is_draining():
                tokens += tokens_of([next(lines)])
            expected = len(tokens) + 60  # Twice the 3 s after which Ray would kill the job.
            tokens += tokens_of(islice(lines, 60))
        tiny().assert_greedy([1], tokens, expected)
        assert stopping.result().returncode == 0
    wait_for(lambda: not ray.ours(), "its processes to end", 60)
    with pytest.raises(httpx.ConnectError):
        serving.apis[0].http.get("/health")
    script = "import ray; ray.init(); print('left', ray.available_resources()['CPU'])"
    wait_for(
        lambda: "left 4.0" in run("python", "-c", script, env=environment(**ray.env)).stdout,
        "its CPUs",
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--threads", 3], "needs 3 CPU(s), but the best Ray node has 2"),
        (["--device", "cuda", "--cpus-per-rank", 0], "needs 1 GPU(s), but the best Ray node has 0"),
    ],
)
def test_what_can_never_be_placed_is_reported(ray, tiny, flags, message):
    result = run("kvrelay", "serve", tiny().folder, "--port", 0, *flags, env=environment(**ray.env))
    assert message in only_error(result)
