"""The overlapped loop, and decode steps on fixed tensors as CUDA graphs need them."""

import pytest

from kvrelay.common.model_config import open_model
from kvrelay.common.settings import EngineSettings, ModelSettings
from kvrelay.engine.assembly import build_engine
from kvrelay.engine.graphs import DecodeGraphs
from kvrelay.engine.loading import load_rank
from tests.support.engines import generate, make_engine
from tests.support.models import SIDE_MODELS, random_tokens

MODELS = {"llama": {}, **SIDE_MODELS}
PROMPTS = [random_tokens(length, "overlap") for length in (1, 16, 34, 70, 90)]


@pytest.mark.parametrize("name", ["llama", "granite"])
def test_overlap_changes_no_token_under_stops_penalties_and_retraction(tiny, name):
    sizes = {"max_total_tokens": 416, "chunked_prefill_size": 32}
    how = {"temperature": 0.8, "frequency_penalty": 0.7, "stop_token_ids": frozenset([9])}
    plain, overlapped = (
        make_engine(tiny(**MODELS[name]), overlap_schedule=mode, **sizes) for mode in ("off", "on")
    )
    expected = generate(plain, PROMPTS, 150, **how)
    assert generate(overlapped, PROMPTS, 150, **how) == expected
    assert overlapped.prepare
    assert overlapped.scheduler.totals.retractions > 0
    assert min(map(len, expected)) < 150


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_padded_steps_on_fixed_tensors_equal_transformers(tiny, name):
    """Without a GPU, each replay runs the step again on the tensors that a graph would hold."""
    model, replayed = tiny(**MODELS[name]), set()
    source = open_model(ModelSettings(str(model.folder)))
    settings = EngineSettings(
        device="cpu", max_total_tokens=1024, chunked_prefill_size=8, threads=1
    )
    rank = load_rank(source, settings)
    engine = build_engine(source, settings, rank, None, record_events=False)

    def capture(runs):
        return [lambda run=run: replayed.add(run) or run() for run in runs]

    engine.runner._compute = DecodeGraphs(
        rank.stage, rank.ends.embed, rank.info, 6, capture
    ).compute
    for prompt, output in zip(PROMPTS, generate(engine, PROMPTS, 40), strict=True):
        model.assert_greedy(prompt, output, 40)
    assert len(replayed) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_graphs_and_overlap_on_cuda_equal_transformers(tiny, name):
    model = tiny(**MODELS[name])
    engine = make_engine(model, device="cuda", chunked_prefill_size=8)
    assert engine.prepare
    for prompt, output in zip(PROMPTS, generate(engine, PROMPTS, 40), strict=True):
        model.assert_greedy(prompt, output, 40)
