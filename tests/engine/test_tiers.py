"""Real pools and threads between the tiers."""

import shutil
import threading
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.common.config.settings import ColocatedRanks, EngineSettings, ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import open_model
from kvrelay.engine.factory import load_engine
from kvrelay.engine.tiers import assembly, storage_io
from kvrelay.engine.tiers.assembly import storage_key_origin
from kvrelay.storage import call_guard
from kvrelay.storage.local.folder_store import FolderStore
from tests.support.engines import make_engine
from tests.support.marks import quick_only_for
from tests.support.models import AUX_GROUP_MODELS, CURRENT_MODELS, Model, random_tokens
from tests.support.programs import wait_for
from tests.support.tiered import assert_tiers_keep_logits, serve

MODELS = {"llama": {}, "deepseek": {"family": "deepseek_v32"}, **AUX_GROUP_MODELS}
ORIGIN = ("llama-a7212cb93948", "5408b16dc75098f7f3b98fabb7e2b8eb", "bfloat16", "cpu tp=1")


@pytest.mark.parametrize("name", [*MODELS, *quick_only_for(["gemma4"], CURRENT_MODELS)])
def test_logits_keep_their_bits_through_each_tier_and_a_restart(tiny, tmp_path, name):
    assert_tiers_keep_logits(
        partial(make_engine, tiny(**(MODELS | CURRENT_MODELS)[name])), tmp_path
    )


def test_pages_of_other_weights_or_another_dtype_or_page_size_are_not_used(tiny, tmp_path):
    def cached(model, **settings):
        return serve(make_engine(model, storage_cache=str(tmp_path), **settings))[0]

    assert cached(tiny()) == cached(tiny(seed=1)) == 0
    assert cached(tiny(), dtype="bfloat16") == cached(tiny(), page_size=8) == 0
    assert cached(tiny()) == 144


def test_pages_are_not_used_after_one_row_of_the_weights_has_changed(tiny, tmp_path):
    model = Model(shutil.copytree(tiny().folder, tmp_path / "model"))
    before = make_engine(model, storage_cache=str(tmp_path / "store"))
    serve(before)
    weights = {k: v.clone() for k, v in load_file(model.folder / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][128] += 1
    save_file(weights, model.folder / "model.safetensors")
    after = make_engine(model, storage_cache=str(tmp_path / "store"))
    assert after.info.weights_revision != before.info.weights_revision
    assert serve(after)[0] == 0


def test_a_folder_is_not_taken_to_hold_more_than_its_limit(tiny, tmp_path):
    engine = make_engine(tiny(), storage_cache=str(tmp_path), storage_cache_gb=4e-4)
    for seed in range(8):
        serve(engine, random_tokens(150, seed))
    assert (
        0
        < engine.scheduler.kv_cache.tiers.stored.counts().cached * engine.memory.group.page_bytes
        <= 4e5
    )


def test_a_store_that_hangs_is_given_up_and_its_late_answer_lands_nowhere(
    tiny, tmp_path, monkeypatch
):
    _, expected = serve(make_engine(tiny(), storage_cache=str(tmp_path)))
    engine, read, freed = (
        make_engine(tiny(), storage_cache=str(tmp_path)),
        FolderStore.read,
        threading.Event(),
    )
    monkeypatch.setattr(call_guard, "TIMEOUT_S", 1)
    monkeypatch.setattr(FolderStore, "read", lambda *a: freed.wait(60) and read(*a))
    cached, logits = serve(engine)
    assert (cached, engine.storage_failures(), torch.equal(logits, expected)) == (0, 1, True)
    engine.memory.tensor.zero_()
    freed.set()
    wait_for(
        engine.scheduler.kv_cache.tiers._movers._own_mover._storage_io._read_guard._last_call.done,
        "the late answer",
    )
    assert not engine.memory.tensor.any()


def test_a_slow_read_is_cut_short_and_the_rest_is_computed(tiny, tmp_path, monkeypatch):
    _, expected = serve(make_engine(tiny(), storage_cache=str(tmp_path)))
    engine = make_engine(tiny(), storage_cache=str(tmp_path))
    two_seconds_a_page = SimpleNamespace(monotonic=partial(next, count(0, 2)))
    monkeypatch.setattr(storage_io, "time", two_seconds_a_page)
    monkeypatch.setattr(storage_io, "_BYTES_PER_CALL", 1)
    cached, logits = serve(engine)
    assert (cached, engine.storage_failures(), torch.equal(logits, expected)) == (32, 1, True)


def test_what_keys_in_storage_are_made_from_stays_as_it_is(smollm):
    """Or what users have stored would be lost to them."""
    info = make_engine(smollm, max_total_tokens=16).info
    assert storage_key_origin(info, EngineSettings()) == ORIGIN


@pytest.mark.parametrize(("tokens", "cause"), [(5, "at least one page"), (10**12, "is free")])
def test_a_host_tier_that_cannot_be_is_refused(tiny, tokens, cause):
    with pytest.raises(ConfigError, match=f"--host-cache-tokens .*{cause}"):
        make_engine(tiny(), host_cache_tokens=tokens)


@pytest.mark.parametrize("on_host", [1, 4])
def test_a_host_tier_that_fits_only_alone_gets_a_warning(tiny, monkeypatch, caplog, on_host):
    pool_bytes = make_engine(tiny()).memory.num_bytes
    monkeypatch.setattr(assembly, "available_memory_bytes", lambda: 10 * pool_bytes)
    settings = EngineSettings(device="cpu", max_total_tokens=4096, host_cache_tokens=8192)
    load_engine(open_model(ModelSettings(str(tiny().folder))), settings, ColocatedRanks(on_host))
    assert ("they will run out of memory" in caplog.text) == (on_host == 4)
