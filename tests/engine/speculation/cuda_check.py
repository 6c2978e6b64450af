"""Verifies drafts on the CUDA backend in Triton's interpreter. `test_verification.py` runs it."""

import sys
from pathlib import Path

from tests.support.drafters import draft_eagerly
from tests.support.engines import generate, make_engine
from tests.support.models import Model, random_tokens
from tests.support.triton_backend import InterpretedBackend

if __name__ == "__main__":
    model, prompts = Model(Path(sys.argv[1])), [random_tokens(length, 0) for length in (3, 27)]
    how = {"frequency_penalty": 0.5}
    expected = generate(make_engine(model, speculative_algorithm="off"), prompts, 10, **how)
    for graphs in (True, False):
        settings = {"max_running_requests": 8, "disable_cuda_graph": not graphs}
        engine = make_engine(model, backend=InterpretedBackend(), **settings)
        draft_eagerly(engine, expected, "random", 3)
        assert generate(engine, prompts, 10, **how) == expected
        totals = engine.scheduler.totals
        assert 0 < totals.accepted_tokens < totals.draft_tokens
