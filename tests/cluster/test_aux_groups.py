"""Window and recurrent layers behind a router, with both tiers on."""

import shutil

import pytest

from tests.support.models import AUX_GROUP_MODELS, random_tokens
from tests.support.programs import Cluster, tokens_of

pytestmark = pytest.mark.slow

# For each model: its auxiliary cache group, and how many pages back that group reaches.
# Each model's auxiliary cache group, and that group's `lookback_pages`.
AUX_GROUPS = {"gemma": ("window", 2), "granite": ("recurrent", 1)}


@pytest.fixture(scope="module", params=AUX_GROUPS)
def cluster(request, tiny, tmp_path_factory):
    settings = {
        "enable_fault_injection": True,
        "chunked_prefill_size": 32,
        "max_total_tokens": 512,
        "host_cache_tokens": 4096,
        "storage_cache": tmp_path_factory.mktemp("store"),
    }
    with Cluster(tiny(**AUX_GROUP_MODELS[request.param]), **settings) as cluster:
        cluster.aux_group, cluster.lookback_pages = AUX_GROUPS[request.param]
        cluster.folder = settings["storage_cache"]
        prefill = cluster.worker("prefill", pp_size=2)
        decodes = [
            cluster.worker("decode", max_local_prefill_tokens=0, overlap_schedule="on"),
            cluster.worker("decode", max_local_prefill_tokens=16),
        ]
        cluster.api = cluster.route([prefill], decodes).wait_until_ready()
        yield cluster


def served(cluster, prompt, decode="decode-0", length=20):
    """Returns the cached tokens."""
    reply = cluster.api.post(prompt, length, headers={"x-kvrelay-prefer": decode}).json()
    cluster.model.assert_greedy(prompt, reply["choices"][0]["token_ids"], length)
    cluster.api.assert_clean()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_only_the_last_pages_of_an_auxiliary_cache_group_are_transferred(cluster):
    assert served(cluster, random_tokens(200, "first")) == 0
    received = cluster.api.total("decode-0", "received_pages")
    assert received == {"full": 13, cluster.aux_group: cluster.lookback_pages + 1}


@pytest.mark.parametrize("length", [2, 17, 33, 34, 49, 98])  # 34 and 98 end in a one-token chunk.
def test_split_output_equals_transformers_cold_and_warm(cluster, length):
    prompt = random_tokens(length, "split")
    assert [served(cluster, prompt) for _ in range(2)] == [0, (length - 1) // 16 * 16]


def test_a_fork_resumes_from_the_shared_part(cluster):
    shared = random_tokens(100, "fork")
    cached = [served(cluster, shared + random_tokens(70, branch)) for branch in range(3)]
    assert (cached[0], cached[2]) == (0, 96)


def test_after_eviction_each_stage_gets_its_pages_back_from_the_host_and_from_storage(cluster):
    api, prompt = cluster.api, random_tokens(150, "evicted")
    served(cluster, prompt)
    served(cluster, random_tokens(505, "large"), length=1)
    for tier in ("host", "storage"):
        assert served(cluster, prompt) == 144
        assert api.total("prefill-0", "hit_tokens")[tier] == 144
        api.flush()


def test_decode_does_not_prefill_what_storage_has_lost(cluster):
    api, prompt = cluster.api, random_tokens(150, "lost")
    served(cluster, prompt, "decode-1")
    api.flush()
    served(cluster, prompt, "decode-1")
    assert api.total("decode-1", "hit_tokens")["storage"] == 144
    api.flush()
    shutil.rmtree(cluster.folder)
    assert served(cluster, prompt, "decode-1") == 0
    assert api.total("decode-1", "prefill_tokens") == 5


def test_retracted_streams_equal_transformers(cluster):
    api, prompts = cluster.api, [random_tokens(60, seed) for seed in range(3)]
    api.pace("decode-0", 0.002)
    outputs = api.generate_together(prompts, 260, headers={"x-kvrelay-prefer": "decode-0"})
    api.clear_faults("decode-0")
    for prompt, output in zip(prompts, outputs, strict=True):
        cluster.model.assert_greedy(prompt, output, 260)
    api.assert_clean()
    assert api.total("decode-0", "retractions") > 0


def test_a_stream_that_fails_over_equals_transformers(cluster):
    api, prompt = cluster.api, random_tokens(90, "moved")
    api.arm("decode-0", "step", "kill", skip=45)
    with api.stream(prompt, 100, headers={"x-kvrelay-prefer": "decode-0"}) as response:
        cluster.model.assert_greedy(prompt, tokens_of(response.iter_lines()), 100)
    api.assert_clean()
    assert api.failovers() == 1
