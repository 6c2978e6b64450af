"""The overlapped loop, and decode steps on fixed tensors as CUDA graphs need them."""

import weakref

import pytest

from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.model.source import open_model
from kvrelay.engine import loading
from kvrelay.engine.backends.cpu import CpuBackend
from kvrelay.engine.parallel.communicator import Communicator
from tests.support.engines import generate, make_engine
from tests.support.models import AUX_GROUP_MODELS, random_tokens

MODELS = {"llama": {}, **AUX_GROUP_MODELS}
PROMPTS = [random_tokens(length, "overlap") for length in (1, 16, 34, 70, 90)]


class CpuBackendWithGraphs(CpuBackend):
    def __init__(self):
        self.replayed = set()

    def capture(self, runs):
        return [lambda run=run: self.replayed.add(run) or run() for run in runs]


@pytest.mark.parametrize("name", ["llama", "granite"])
def test_overlap_changes_no_token_under_stops_penalties_and_retraction(tiny, name):
    sizes = {"max_total_tokens": 416, "chunked_prefill_size": 32}
    how = {"temperature": 0.8, "frequency_penalty": 0.7, "stop_token_ids": frozenset([9])}
    how["seed"] = 2  # Some outputs then stop early, and the others still overflow the pool.
    plain, overlapped = (
        make_engine(tiny(**MODELS[name]), overlap_schedule=mode, **sizes) for mode in ("off", "on")
    )
    expected = generate(plain, PROMPTS, 150, **how)
    assert generate(overlapped, PROMPTS, 150, **how) == expected
    assert overlapped.overlapped
    assert overlapped.scheduler.totals.retractions > 0
    assert min(map(len, expected)) < 150


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_padded_steps_on_fixed_tensors_equal_transformers(tiny, name):
    """Without a GPU, each replay runs the step again on the tensors that a graph would hold."""
    model, backend = tiny(**MODELS[name]), CpuBackendWithGraphs()
    engine = make_engine(model, backend=backend, chunked_prefill_size=8, max_running_requests=6)
    for prompt, output in zip(PROMPTS, generate(engine, PROMPTS, 40), strict=True):
        model.assert_greedy(prompt, output, 40)
    assert len(backend.replayed) == 4


@pytest.mark.parametrize("shape", [{"tp_size": 2}, {"pp_size": 2}], ids=str)
def test_every_rank_of_a_parallel_worker_replays_graphs(tiny, shape, monkeypatch):
    backends = []

    def new_backend(device):
        backends.append(backend := CpuBackendWithGraphs())
        return backend

    monkeypatch.setattr(loading, "backend_for", new_backend)
    engine = make_engine(tiny(), max_running_requests=6, **shape)
    for prompt, output in zip(PROMPTS, generate(engine, PROMPTS, 12), strict=True):
        tiny().assert_greedy(prompt, output, 12)
    assert [bool(backend.replayed) for backend in backends] == [True, True]


def test_graphs_are_freed_before_the_mesh_whose_all_reduces_they_hold(tiny):
    freed = []

    class Backend(CpuBackend):
        def capture(self, runs):
            weakref.finalize(replay := lambda: None, freed.append, "graphs")
            return [replay] * len(runs)

    weakref.finalize(communicator := Communicator(), freed.append, "mesh")
    settings = EngineSettings(device="cpu", max_total_tokens=256, threads=1)
    source = open_model(ModelSettings(str(tiny().folder)))
    rank = loading.load_rank(source, settings, communicator=communicator, backend=Backend())
    del communicator, rank
    assert freed == ["graphs", "mesh"]
