"""A request with many choices finishes on a small cluster, and leaves room for others."""

import json

import pytest

from tests.support.models import random_tokens
from tests.support.programs import Cluster, chunks_of, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tiny):
    limits = {"max_running_requests": 4, "max_queued_requests": 16}
    with Cluster(tiny(), enable_fault_injection=True, **limits) as cluster:
        workers = [cluster.worker("prefill")], [cluster.worker("decode")]
        cluster.api = cluster.route(*workers, failover_timeout=0.5).wait_until_ready()
        yield cluster


@pytest.fixture
def api(cluster):
    yield cluster.api
    cluster.api.clear_faults("decode-0")
    cluster.api.assert_clean()


def test_more_choices_than_the_queue_holds_all_finish_and_another_request_goes_first(cluster, api):
    prompt, other = random_tokens(100, "many"), random_tokens(100, "other")
    api.pace("decode-0", 0.2)
    with api.stream(prompt, 50, n=64) as response:
        wait_for(lambda: api.workers()["decode-0"]["waiting"] == 60, "every choice to be queued")
        cluster.model.assert_greedy(other, api.generate(other, 4), 4)
        assert api.total("decode-0", "retractions") == 1, "it waited for a choice to finish"
        api.clear_faults("decode-0")
        outputs = [[] for _ in range(64)]
        for chunk in chunks_of(response.iter_lines()):
            assert "choices" in chunk, json.dumps(chunk)
            [choice] = chunk["choices"]
            outputs[choice["index"]] += choice["token_ids"]
    cluster.model.assert_greedy(prompt, outputs[0], 50)
    assert [len(output) for output in outputs] == [50] * 64


def test_a_batch_of_more_prompts_than_the_queue_holds_is_served(cluster, api):
    prompts = [random_tokens(60, seed) for seed in range(40)]
    response = api.post(prompts, 2)
    assert response.status_code == 200, response.text
    for prompt, choice in zip(prompts, response.json()["choices"], strict=True):
        cluster.model.assert_greedy(prompt, choice["token_ids"], 2)
