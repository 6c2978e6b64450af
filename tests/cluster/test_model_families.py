"""Mixtures of experts, Qwen3.5 and Gemma 4 behind a router, between workers of different shapes."""

import pytest

from tests.support.models import CURRENT_MODELS, EXPERT_MODELS, random_tokens
from tests.support.programs import Cluster, tokens_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", CURRENT_MODELS)
def test_split_cached_and_moved_output_equals_transformers(tiny, name):
    model, prompt = tiny(**CURRENT_MODELS[name]), random_tokens(98, name)
    ranks = {"tp_size": 2, "ep_size": 2 if name in EXPERT_MODELS else 1}
    with Cluster(model, enable_fault_injection=True, chunked_prefill_size=24) as cluster:
        prefill = cluster.worker("prefill", **ranks)
        decodes = [cluster.worker("decode", max_local_prefill_tokens=0, pp_size=n) for n in (1, 2)]
        api = cluster.route([prefill], decodes).wait_until_ready()
        prefer = {"headers": {"x-kvrelay-prefer": "decode-0"}}
        for cached in (0, 96):
            reply = api.post(prompt, 12, **prefer).json()
            model.assert_greedy(prompt, reply["choices"][0]["token_ids"], 12)
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        assert api.total("decode-0", "received_pages")
        assert api.overlaps(prompt)["prefill-0"] == 96  # The router knows this from the events.

        api.arm("decode-0", "step", "kill", skip=6)
        with api.stream(prompt, 60, **prefer) as response:
            model.assert_greedy(prompt, tokens_of(response.iter_lines()), 60)
        api.assert_clean()
        assert api.failovers() == 1
        assert api.total("decode-1", "received_pages")
