"""An engine that started as prefill decodes like one that started as decode, from its old cache."""

import shutil
import subprocess
import sys

import pytest

from kvrelay.common.config.settings import NO_COLOCATION, EngineSettings, ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import open_model
from kvrelay.engine.decode_parts import DecodeParts
from kvrelay.engine.factory import build_engine, load_on_device
from kvrelay.engine.parallel.communicator import Communicator
from kvrelay.engine.scheduler.request import Phase, Request
from tests.support.engines import generate, make_engine
from tests.support.gguf_files import WIDE, tiny_gguf
from tests.support.models import Model, random_tokens, retrained
from tests.support.needs import need_module
from tests.support.programs import environment

PROMPTS = [random_tokens(length, "switch") for length in (33, 20)]


class PrefillEngine:
    """Has the first prompt in its cache."""

    def __init__(self, model, backend=None, **settings):
        settings = EngineSettings(
            **{"device": "cpu", "max_total_tokens": 4096, "threads": 1, **settings}
        )
        source, role = open_model(ModelSettings(str(model.folder))), {"prefill_only": True}
        self.rank = rank = load_on_device(
            source,
            settings,
            NO_COLOCATION,
            Communicator(),
            shared_pool=True,
            backend=backend,
            **role,
        )
        self.engine = build_engine(source, settings, rank, None, record_events=False, **role)
        self.parts = DecodeParts(source, settings, rank, self.engine, **role)
        self.prefill(PROMPTS[0])

    def prefill(self, prompt):
        scheduler = self.engine.scheduler
        scheduler.add(request := Request("prefill", list(prompt), len(prompt), None))
        while request.phase is not Phase.PREFILLED:
            scheduler.start_queued_requests()
            assert self.engine.run_batch() is not None
        scheduler.remove(request)

    def as_decode(self):
        self.parts.load(self.parts.open_files())
        return self.parts.adapt(self.engine, prefill_only=False)


def assert_decodes_alike(model, length=12, backend=None, **settings):
    prefill = PrefillEngine(model, backend, **settings)
    assert not prefill.rank.has_head
    engine, how = prefill.as_decode(), {"temperature": 1, "presence_penalty": 1}
    expected = generate(make_engine(model, backend=backend, **settings), PROMPTS, length, **how)
    assert generate(engine, PROMPTS, length, **how) == expected
    assert engine.scheduler.totals.hit_tokens == 32
    return prefill, engine


@pytest.mark.parametrize("settings", [{}, {"quantization": "q4_0", "kv_cache_dtype": "int8"}])
def test_the_head_is_loaded_at_the_first_switch(tiny, settings):
    assert_decodes_alike(tiny(**WIDE), **settings)


def test_the_head_is_loaded_from_gguf(tiny, tmp_path):
    assert_decodes_alike(tiny_gguf(tiny, tmp_path / "model.gguf", "Q8_0"))


def test_the_head_is_loaded_on_mlx(tiny):
    need_module("mlx", "mlx")
    assert_decodes_alike(tiny(), device="mlx")


@pytest.mark.slow
def test_cudas_sampler_grows_and_its_graphs_are_there(tiny):
    """Triton reads TRITON_INTERPRET on import, so the check runs in a process of its own."""
    need_module("triton", "cuda")
    command = [sys.executable, "-m", "tests.engine.cuda_switch_check", tiny().folder]
    subprocess.run(command, env=environment(TRITON_INTERPRET="1"), check=True, timeout=600)


def test_the_draft_model_is_loaded_at_the_first_switch_and_drafts_only_for_decode(tiny):
    prefill, engine = assert_decodes_alike(
        tiny(), 40, speculative_draft_model_path=str(tiny().folder)
    )
    assert engine.scheduler.totals.accepted_tokens
    speculator = engine.scheduler.speculator
    assert prefill.parts.adapt(engine, prefill_only=True).scheduler.speculator is None
    assert prefill.parts.adapt(engine, prefill_only=False).scheduler.speculator is speculator


def test_a_tied_head_needs_no_weight_files(tiny, tmp_path):
    model = tiny(tie_word_embeddings=True)
    prefill = PrefillEngine(copy := Model(shutil.copytree(model.folder, tmp_path / "copy")))
    (copy.folder / "model.safetensors").unlink()
    model.assert_greedy(PROMPTS[0], generate(prefill.as_decode(), PROMPTS, 8)[0], 8)


def test_a_head_is_never_read_from_other_weights(tiny, tmp_path):
    prefill = PrefillEngine(copy := Model(shutil.copytree(tiny().folder, tmp_path / "copy")))
    shutil.copy(retrained(tiny(), tmp_path / "new").folder / "model.safetensors", copy.folder)
    with pytest.raises(ConfigError, match="the weights there have changed"):
        prefill.as_decode()
    assert not prefill.rank.has_head


def test_flags_that_cannot_work_for_decode_leave_an_engine_that_prefills(tiny):
    prefill = PrefillEngine(tiny(), speculative_algorithm="ngram", overlap_schedule="on")
    with pytest.raises(ConfigError, match="does not work with speculative decoding"):
        prefill.as_decode()
    assert (prefill.parts.are_loaded, prefill.rank.has_head) == (False, False)
    prefill.prefill(PROMPTS[1])
    assert prefill.engine.scheduler.totals.prefill_tokens == 32 + 19
