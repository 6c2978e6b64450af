"""Engines in the test's own process."""

import contextlib
from collections import defaultdict
from functools import partialmethod
from types import SimpleNamespace
from unittest import mock

import torch

from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.model.source import open_model
from kvrelay.engine.factory import load_engine
from kvrelay.engine.runner.torch_runner import TorchRunner
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.request import Request


def make_engine(model, *, prefill_only=False, backend=None, **settings):
    settings = {"device": "cpu", "max_total_tokens": 4096, "threads": 1, **settings}
    # With a fixed chunk size, the steps do not depend on how busy the test machine is.
    settings.setdefault("chunked_prefill_size", EngineSettings().chunk_size(_kind(settings)))
    source = open_model(ModelSettings(str(model.folder)))
    settings = EngineSettings(**settings)
    if settings.num_ranks > 1:
        from tests.support.ranks import ThreadedRanks  # One rank needs nothing but the engine.

        return ThreadedRanks(source, settings).engine
    return load_engine(source, settings, prefill_only=prefill_only, backend=backend)


def _kind(settings):
    return settings["device"] if settings["device"] in ("cuda", "mlx") else "cpu"


def generate(engine, prompts, length, earlier=(), **how):
    """Runs the prompts together, after the `earlier` outputs. Each one's seed is its place."""
    requests = [
        Request(str(seed), [*p, *earlier], len(p), SamplingParams(length, **{"seed": seed, **how}))
        for seed, p in enumerate(prompts)
    ]
    for request in requests:
        request.replays_outputs = engine.scheduler.kv_cache.residency.is_lossy
        engine.scheduler.add(request)
    while not all(request.finish_reason for request in requests):
        engine.scheduler.start_queued_requests()
        assert engine.run_batch() is not None, "the engine is stuck"
    assert engine.scheduler.kv_cache.cache.counts().held == 0
    return [request.output_ids for request in requests]


@contextlib.contextmanager
def tapped_logits(tap):
    """Calls `tap(seed, position, logits)` for each row that is sampled from."""

    def with_tap(runner, method, launched):
        sampler = runner._sampler

        def sample(logits, requests):
            for row, request in zip(logits, requests, strict=True):
                tap(request.params.seed, len(request.tokens), row.cpu().clone())
            return sampler.sample(logits, requests)

        with mock.patch.object(runner, "_sampler", SimpleNamespace(sample=sample)):
            return method(runner, launched)

    tapped = {
        name: partialmethod(with_tap, getattr(TorchRunner, name))
        for name in ("_queue_sampling", "_verify")
    }
    with mock.patch.multiple(TorchRunner, **tapped):
        yield


def logits_of(engine, prompts, length, earlier=()):
    """The outputs, and for each the rows of logits that its new tokens were chosen from."""
    rows = defaultdict(
        dict
    )  # By position, since a step that a retraction makes stale is run again.
    with tapped_logits(lambda seed, position, row: rows[seed].update({position: row})):
        outputs = generate(engine, prompts, length, earlier)
    return outputs, [list(rows[seed].values()) for seed in range(len(prompts))]


def check_logits(engine, model, prompts, length=5):
    """Compares every logit. Returns the outputs, and the tokens that the cache supplied."""
    before = engine.scheduler.totals.hit_tokens
    outputs, logits = logits_of(engine, prompts, length)
    for prompt, output, rows in zip(prompts, outputs, logits, strict=True):
        expected = model.logits(prompt, output)
        torch.testing.assert_close(torch.stack(rows), expected, atol=5e-4, rtol=0)
    return outputs, engine.scheduler.totals.hit_tokens - before
