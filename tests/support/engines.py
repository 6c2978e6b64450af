"""Engines in the test's own process."""

import contextlib
from collections import defaultdict
from unittest import mock

from kvrelay.common.model_config import open_model
from kvrelay.common.settings import EngineSettings, ModelSettings
from kvrelay.engine import runner
from kvrelay.engine.loading import load_engine
from kvrelay.engine.request import Generation, Request


def make_engine(model, *, prefill_only=False, **settings):
    settings = {"device": "cpu", "max_total_tokens": 4096, "threads": 1, **settings}
    source = open_model(ModelSettings(str(model.folder)))
    return load_engine(source, EngineSettings(**settings), prefill_only=prefill_only)


def generate(engine, prompts, length, **how):
    """Runs the prompts together. Each one's seed is its place in the list."""
    requests = [
        Request(str(seed), list(prompt), len(prompt), Generation(length, **{"seed": seed, **how}))
        for seed, prompt in enumerate(prompts)
    ]
    for request in requests:
        engine.scheduler.add(request)
    while not all(request.finish_reason for request in requests):
        engine.scheduler.start_waiting()
        assert engine.run_batch(), "the engine is stuck"
    assert engine.scheduler.cache.counts().held == 0
    return [request.output_ids for request in requests]


@contextlib.contextmanager
def tapped_logits(tap):
    """Calls `tap(seed, position, logits)` for each row that is sampled from."""
    sample = runner.sample

    def tapped(logits, generations, positions):
        for row, how, position in zip(logits, generations, positions, strict=True):
            tap(how.seed, position, row.cpu().clone())
        return sample(logits, generations, positions)

    with mock.patch.object(runner, "sample", tapped):
        yield


def logits_of(engine, prompts, length):
    """The outputs, and for each the rows of logits that it was chosen from."""
    rows = defaultdict(list)
    with tapped_logits(lambda seed, _, row: rows[seed].append(row)):
        outputs = generate(engine, prompts, length)
    return outputs, [rows[seed] for seed in range(len(prompts))]
