"""Runs a draft model on the CUDA backend in Triton's interpreter, for `test_draft_model.py`."""

import sys
from pathlib import Path

from tests.support.drafters import drafting_engine
from tests.support.engines import generate, make_engine
from tests.support.models import Model, random_tokens
from tests.support.triton_backend import InterpretedBackend

if __name__ == "__main__":
    model, prompts = Model(Path(sys.argv[1])), [random_tokens(length, 0) for length in (3, 20)]
    how = {"temperature": 0.8, "frequency_penalty": 0.5}
    expected = generate(make_engine(model, speculative_algorithm="off"), prompts, 8, **how)
    engine, _ = drafting_engine(
        model, model, max_draft_tokens=3, backend=InterpretedBackend(), max_running_requests=2
    )
    assert generate(engine, prompts, 8, **how) == expected
    assert engine.scheduler.totals.accepted_tokens == engine.scheduler.totals.draft_tokens > 8
