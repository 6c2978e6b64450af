"""HiSparse behind a router: long prompts, failover, and what the caches are left with."""

import pytest

from tests.support.models import random_tokens
from tests.support.programs import Cluster, served, tokens_of
from tests.support.quest import quest_logits

pytestmark = pytest.mark.slow

TOP_K = 96
SPARSE = {"enable_hisparse": True, "hisparse_top_k": TOP_K, "max_total_tokens": 512}


@pytest.fixture(scope="module")
def cluster(tiny):
    with Cluster(tiny(), transfer_backend="tcp", enable_fault_injection=True) as cluster:
        cluster.prefill = cluster.worker("prefill")
        cluster.decodes = [
            cluster.worker("decode", **SPARSE, hisparse_device_buffer_size=TOP_K),
            cluster.worker("decode", **SPARSE, pp_size=2),
        ]
        cluster.api = cluster.route([cluster.prefill], cluster.decodes).wait_until_ready()
        yield cluster


def assert_sparse(model, prompt, output, length):
    model.assert_greedy(prompt, output, length, quest_logits(model, prompt, output, TOP_K))


@pytest.mark.parametrize("decode", ["decode-0", "decode-1"])
def test_a_prompt_longer_than_the_device_pool_is_served(cluster, decode):
    api, prompt = cluster.api, random_tokens(1500, decode)
    for cached in (0, 1488):
        reply = api.post(prompt, 20, headers={"x-kvrelay-prefer": decode}).json()
        assert_sparse(cluster.model, prompt, reply["choices"][0]["token_ids"], 20)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
    api.assert_clean()
    worker = api.workers()[decode]
    assert min(worker["totals"][f"hisparse_{kind}_bytes"] for kind in ("hit", "swapped")) > 0
    assert (worker["index"]["pages"], worker["totals"]["hit_tokens"]) == (
        {"host": 93},
        {"host": 1488},
    )


def test_a_stream_that_fails_over_keeps_its_tokens_and_leaves_no_lossy_page(cluster):
    api, prompt = cluster.api, random_tokens(200, "moved")
    api.flush()
    api.arm("decode-0", "step", "kill", skip=70)
    with api.stream(prompt, 150, headers={"x-kvrelay-prefer": "decode-0"}) as response:
        output = tokens_of(response.iter_lines())
    assert_sparse(cluster.model, prompt, output, 150)
    api.assert_clean()
    workers = api.workers()
    assert (api.failovers(), workers["decode-0"]["state"]) == (1, "unreachable")
    assert [workers[name]["pages"]["cached"] for name in ("prefill-0", "decode-1")] == [12, 12]
    # The next turn of a chat gets exact KV for the answer too.
    assert_sparse(cluster.model, prompt + output, api.generate(prompt + output, 8), 8)


def test_after_failed_handoffs_a_long_prompt_tries_prefill_again(cluster):
    api, prompt = cluster.api, random_tokens(900, "again")
    api.arm("prefill-0", "write", "fail", times=6)  # Enough for the pair to rest.
    assert_sparse(cluster.model, prompt, api.generate(prompt, 8), 8)
    assert api.workers()["prefill-0"]["faults_fired"] == {"write:fail": 6}


def test_without_a_prefill_worker_only_what_fits_the_device_is_served(cluster):
    api, prompt = cluster.api, random_tokens(400, "alone")
    cluster.prefill.kill()
    api.wait_for_state("prefill-0", "unreachable")
    assert_sparse(cluster.model, prompt, api.generate(prompt, 8), 8)
    refused = api.post(random_tokens(600, "alone"))
    assert (refused.status_code, "need a prefill worker" in refused.text) == (503, True)


def test_deepseek_on_ray_with_tp_into_pp_and_hisparse_equals_transformers(tiny):
    model = tiny("deepseek_v32")
    flags = ["--prefill-tp-size", 2, "--decode-pp-size", 2, "--enable-hisparse", "--device", "cpu"]
    with served(model.folder, *flags, "--decode-max-total-tokens", 256) as (_, api):
        prompts = [random_tokens(length, 0) for length in (10, 81, 290)]
        for prompt, output in zip(prompts, api.generate_together(prompts, 12), strict=True):
            model.assert_greedy(prompt, output, 12)
        api.assert_clean()
        workers = api.workers()
    assert [len(set(worker["pids"])) for worker in workers.values()] == [2, 2]
    totals = workers["decode-0"]["totals"]
    assert sum(totals["received_tokens"].values()) == 369
    assert totals["hisparse_swapped_bytes"] > 0
