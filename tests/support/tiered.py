"""Requests on an engine that has lower tiers."""

import time

import torch

from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.request import Request
from tests.support.engines import tapped_logits
from tests.support.models import random_tokens

PROMPT = random_tokens(150, "tiers")


def serve(engine, prompt=PROMPT):
    """Returns the cached tokens, and the logits."""
    request, rows = Request("r", list(prompt), len(prompt), SamplingParams(4)), []
    engine.scheduler.add(request)
    deadline_s = time.monotonic() + 120
    with tapped_logits(lambda seed, position, row: rows.append(row)):
        while not request.finish_reason or engine.scheduler.kv_cache.tiers.num_pending_writes:
            assert time.monotonic() < deadline_s, "gave up waiting for the request and its writes"
            engine.scheduler.start_queued_requests()
            engine.run_batch()
            time.sleep(0.001)
    return request.num_cached_tokens, torch.stack(rows)


def assert_tiers_keep_logits(make_engine, folder, prompt=PROMPT):
    """Bit for bit, when the prompt's pages come from the host tier, and after a restart."""
    settings = {"dtype": "bfloat16", "storage_cache": str(folder)}
    engine = make_engine(host_cache_tokens=8192, **settings)
    serve(engine, prompt)
    cached, expected = serve(engine, prompt)
    engine.scheduler.kv_cache.cache.evict_all()
    restarted = make_engine(**settings)
    assert cached == (len(prompt) - 1) // 16 * 16
    for each, tier in ((engine, "host"), (restarted, "storage")):
        assert torch.equal(serve(each, prompt)[1], expected)
        assert each.scheduler.totals.fetched_tokens == {tier: cached}
