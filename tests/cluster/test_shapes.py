"""PP and TP in real processes: every prefill shape into every decode shape."""

import os
import signal
from itertools import product

import psutil
import pytest

from tests.support.models import random_tokens
from tests.support.programs import Cluster, is_running, only_error, run, tokens_of, wait_for

PREFILLS = [{}, {"pp_size": 2, "pp_layer_partition": "2,1"}, {"pp_size": 3}, {"tp_size": 2}]
DECODES = [{}, {"pp_size": 2}, {"tp_size": 2}, {"pp_size": 2, "tp_size": 2}]


@pytest.fixture(scope="module")
def cluster(tiny):
    usual = {"chunked_prefill_size": 32, "max_local_prefill_tokens": 0}
    with Cluster(tiny(), enable_fault_injection=True, **usual) as cluster:
        prefills = [cluster.worker("prefill", **shape) for shape in PREFILLS]
        cluster.decodes = [cluster.worker("decode", **shape) for shape in DECODES]
        cluster.api = cluster.route(prefills, cluster.decodes).wait_until_ready()
        yield cluster


def test_two_stages_feed_two_tensor_parallel_ranks_and_equal_transformers(tiny):
    with Cluster(tiny(), chunked_prefill_size=32, max_local_prefill_tokens=0) as cluster:
        prefill, decode = cluster.worker("prefill", pp_size=2), cluster.worker("decode", tp_size=2)
        api = cluster.route([prefill], [decode]).wait_until_ready()
        prompts = [random_tokens(length, "two shapes") for length in (2, 17, 34, 150)]
        for prompt, output in zip(prompts, api.generate_together(prompts, 12), strict=True):
            tiny().assert_greedy(prompt, output, 12)
        api.assert_clean()
        assert sum(api.total("decode-0", "received_tokens").values()) == 1 + 16 + 33 + 149


def prefer(prefill, decode):
    return {"x-kvrelay-prefer": f"prefill-{prefill},decode-{decode}"}


@pytest.mark.slow
@pytest.mark.parametrize(("prefill", "decode"), list(product(range(4), range(4))))
def test_each_pair_of_shapes_equals_transformers(cluster, prefill, decode):
    api = cluster.api
    prompts = [random_tokens(length, (prefill, decode)) for length in (2, 17, 34, 150)]
    before, failovers = api.workers(), api.failovers()
    for cached in (0, 16 + 32 + 144):
        outputs = api.generate_together(prompts, 12, headers=prefer(prefill, decode))
        for prompt, output in zip(prompts, outputs, strict=True):
            cluster.model.assert_greedy(prompt, output, 12)
        api.assert_clean()
        own, was = (w[f"decode-{decode}"]["totals"] for w in (api.workers(), before))
        assert own["hit_tokens"]["device"] - was["hit_tokens"]["device"] == cached
    assert sum(own["received_tokens"].values()) - sum(was["received_tokens"].values()) == 206
    computed = before[f"prefill-{prefill}"]["totals"]["prefill_tokens"]
    assert api.total(f"prefill-{prefill}", "prefill_tokens") - computed == 206
    assert api.failovers() == failovers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("worker", "rank", "point", "action"),
    [("decode-3", 2, "land", "corrupt"), ("prefill-2", 1, "write", "fail")],
)
def test_one_ranks_failed_transfer_is_tried_again_and_leaks_nothing(
    cluster, worker, rank, point, action
):
    api, prompt = cluster.api, random_tokens(100, worker)

    def failed():
        """The side that hears of it second may have been cancelled by then."""
        return sum(api.total(name, "failed_transfers") for name in ("prefill-2", "decode-3"))

    before, failovers = failed(), api.failovers()
    api.arm(worker, point, action, rank=rank, skip=1)
    cluster.model.assert_greedy(prompt, api.generate(prompt, 8, headers=prefer(2, 3)), 8)
    api.assert_clean()
    assert (failed() > before, api.failovers()) == (True, failovers + 1)
    wait_for(lambda: api.workers()[worker]["faults_fired"] == {f"{point}:{action}": 1}, "its count")


@pytest.mark.slow
def test_a_fault_for_a_rank_that_cannot_take_it_is_refused(cluster):
    for fields, message in [({"rank": 2}, "last rank is 1"), ({"action": "hoard"}, "only rank 0")]:
        body = {"point": "loop", "action": "kill", "rank": 1, **fields}
        assert message in cluster.api.http.post("/workers/decode-1/faults", json=body).text


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_stream_outlives_a_follower_and_the_worker_comes_back(cluster, how):
    api, prompt = cluster.api, random_tokens(40, how)
    before = api.workers()["decode-1"]
    api.pace("decode-1", 0.02)
    with api.stream(prompt, 300, headers=prefer(1, 1)) as response:
        lines = response.iter_lines()
        first = [next(lines)]
        os.kill(before["pids"][1], how)
        cluster.model.assert_greedy(prompt, tokens_of([*first, *lines]), 300)
    if how == signal.SIGSTOP:
        assert api.workers()["decode-1"]["state"] == "unreachable"
        os.kill(before["pids"][1], signal.SIGCONT)
    else:
        wait_for(lambda: api.workers()["decode-1"]["restarts"], "the restart")
    api.wait_for_state("decode-1", "ready")
    api.clear_faults("decode-1")
    reply = api.post(prompt, 8, headers=prefer(1, 1))
    assert reply.headers["x-kvrelay-decode-worker"] == "decode-1"
    cluster.model.assert_greedy(prompt, reply.json()["choices"][0]["token_ids"], 8)
    api.assert_clean()


@pytest.mark.slow
@pytest.mark.parametrize(("number", "how"), [(2, signal.SIGTERM), (3, signal.SIGKILL)])
def test_followers_end_with_their_first_rank(cluster, number, how):
    first, *followers = map(psutil.Process, cluster.api.workers()[f"decode-{number}"]["pids"])
    first.send_signal(how)
    wait_for(lambda: not any(map(is_running, [first, *followers])), "their end", 60)
    assert "Traceback" not in cluster.decodes[number].log


@pytest.mark.slow
def test_a_later_stage_that_cannot_load_ends_the_worker_with_the_cause(tiny, tmp_path):
    model = tiny(shard="40KB")
    for path in model.folder.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes().replace(b"2.mlp.up_", b"2.mlp.UP_"))
    line = only_error(run("kvrelay-decode", tmp_path, "--pp-size", 2, "--device", "cpu"))
    assert "rank 1: the weights" in line
    assert "lack model.layers.2.mlp.up_proj" in line
