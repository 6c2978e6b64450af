"""A worker that goes idle keeps nothing of the requests that it ran."""

import weakref

import numpy as np
import pytest

from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.request import Request
from tests.support.engines import make_engine, tapped_logits


class AnyToken:
    """Stands in for a `GrammarMatcher`, which can hold a large parser."""

    accepts = is_complete = is_slow = joins_batches = False
    error = ""

    def __init__(self, vocab_size):
        self.allowed = np.ones(vocab_size, np.bool_)

    def advance(self, tokens):
        pass


@pytest.mark.parametrize("overlap", ["off", "on"])
def test_the_last_request_is_neither_sampled_nor_kept_once_it_is_cancelled(tiny, overlap):
    engine = make_engine(tiny(), overlap_schedule=overlap)
    params = SamplingParams(9, frequency_penalty=1)
    request = Request("last", [1], 1, params, matcher=AnyToken(engine.info.vocab_size))
    matcher = weakref.ref(request.matcher)
    engine.scheduler.add(request)
    engine.scheduler.start_queued_requests()
    while not request.output_ids:
        engine.run_batch()
    engine.scheduler.remove(request)
    del request
    sampled = []
    with tapped_logits(lambda seed, position, logits: sampled.append(position)):
        while engine.run_batch() is not None:
            pass
    assert matcher() is None
    assert not sampled
