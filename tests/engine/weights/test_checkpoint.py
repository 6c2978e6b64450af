"""A worker serves the weights that it loaded, and is named by them, whatever the folder does."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.common.config.settings import LOOPBACK, EngineSettings, ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import open_model
from kvrelay.engine.factory import build_engine, load_engine
from kvrelay.engine.loading import load_rank
from kvrelay.engine.parallel.communicator import DistributedCommunicator
from kvrelay.engine.weights.safetensors_checkpoint import SafetensorsCheckpoint
from kvrelay.worker.ranks.link import ReplicatedStore
from tests.engine.test_tiers import serve
from tests.support.engines import generate, make_engine
from tests.support.models import Model, byte_tokenizer, random_tokens, retrained, swap_tokens

PROMPT = random_tokens(40, "weights")
WEIGHTS = "model.safetensors"


def copied(model, tmp_path):
    return Model(shutil.copytree(model.folder, tmp_path / "model"))


def rename_over(model, other):
    for path in other.folder.glob("*.safetensors"):
        shutil.copy(path, model.folder / "incoming").replace(model.folder / path.name)


def copy_over(model, other):
    shutil.copyfile(other.folder / WEIGHTS, model.folder / WEIGHTS)


def copy_over_and_restore_the_time(model, other):
    before = (model.folder / WEIGHTS).stat()
    copy_over(model, other)
    os.utime(model.folder / WEIGHTS, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(model, other):
    os.truncate(model.folder / WEIGHTS, 5000)


def in_mid_load(monkeypatch, change):
    read, names = SafetensorsCheckpoint.read, []

    def read_and_change(checkpoint, name, *arguments, **options):
        names.append(name)
        if len(names) == 10:
            change()
        return read(checkpoint, name, *arguments, **options)

    monkeypatch.setattr(SafetensorsCheckpoint, "read", read_and_change)


def test_rows_in_the_middle_of_a_tensor_change_the_revision(tiny, tmp_path):
    models = tiny(), retrained(tiny(), tmp_path / "model")
    old, new = (make_engine(model).info for model in models)
    assert old.weights_revision != new.weights_revision
    assert old.identity != new.identity


def test_the_same_bytes_in_another_dtype_are_other_weights(tiny, tmp_path):
    model, revisions = copied(tiny(), tmp_path), set()
    halves = {name: w.half() for name, w in load_file(tiny().folder / WEIGHTS).items()}
    for dtype in (torch.float16, torch.bfloat16):
        save_file({name: w.view(dtype) for name, w in halves.items()}, model.folder / WEIGHTS)
        revisions.add(make_engine(model).info.weights_revision)
    assert len(revisions) == 2


def test_a_file_renamed_over_the_weights_in_mid_load_changes_nothing(tiny, tmp_path, monkeypatch):
    model, other, expected = copied(tiny(), tmp_path), tiny(seed=1), make_engine(tiny()).info
    in_mid_load(monkeypatch, lambda: rename_over(model, other))
    engine = make_engine(model)
    tiny().assert_greedy(PROMPT, generate(engine, [PROMPT], 8)[0], 8)
    assert engine.info == expected
    assert make_engine(model).info != expected


@pytest.mark.parametrize(
    ("shard", "change"),
    [
        ("1GB", copy_over),
        ("1GB", copy_over_and_restore_the_time),
        ("1GB", truncate),
        ("200KB", rename_over),
    ],
)
def test_weights_that_could_be_a_blend_are_refused(tiny, tmp_path, monkeypatch, shard, change):
    model, other = copied(tiny(shard=shard), tmp_path), tiny(seed=1, shard=shard)
    in_mid_load(monkeypatch, lambda: change(model, other))
    with pytest.raises(ConfigError, match="safetensors changed while it was being loaded"):
        make_engine(model)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_copy_over_the_file_leaves_the_live_model_as_it_was(tiny, tmp_path, kernels):
    engine = make_engine(model := copied(tiny(), tmp_path), cpu_kernels=kernels)
    copy_over(model, tiny(seed=1))
    tiny().assert_greedy(PROMPT, generate(engine, [PROMPT], 8)[0], 8)


def test_pages_are_stored_under_the_weights_that_computed_them(tiny, tmp_path):
    model, store = copied(tiny(), tmp_path), str(tmp_path / "store")
    source = open_model(ModelSettings(str(model.folder)))
    settings = EngineSettings(device="cpu", max_total_tokens=4096, threads=1, storage_cache=store)
    rank = load_rank(source, settings)
    rename_over(model, tiny(seed=1))
    serve(build_engine(source, settings, rank, None, record_events=False))
    assert serve(make_engine(model, storage_cache=store))[0] == 0
    assert serve(make_engine(tiny(), storage_cache=store))[0] > 0


def test_a_tokenizer_replaced_while_the_weights_load_changes_no_grammar(tiny, tmp_path):
    source = open_model(ModelSettings(str((model := copied(tiny(), tmp_path)).folder)))
    swap_tokens(model, "a", "z")
    engine = load_engine(source, EngineSettings(device="cpu", max_total_tokens=256, threads=1))
    allowed = engine.grammars.start('start: "a"', []).result(timeout=60).allowed
    assert allowed.nonzero()[0].tolist() == [byte_tokenizer().token_to_id("a")]


@pytest.mark.parametrize("shape", [{"tp_size": 2}, {"pp_size": 2}])
def test_ranks_with_different_weights_do_not_start(tiny, tmp_path, shape):
    settings = EngineSettings(device="cpu", max_total_tokens=256, threads=1, **shape)
    board, models = (
        ReplicatedStore(lambda note: None),
        [tiny(), retrained(tiny(), tmp_path / "model")],
    )

    def load(rank):
        communicator = DistributedCommunicator(rank, settings, board, LOOPBACK, torch.device("cpu"))
        load_rank(
            open_model(ModelSettings(str(models[rank].folder))), settings, communicator=communicator
        )

    with ThreadPoolExecutor(2) as pool:
        for loading in [pool.submit(load, rank) for rank in range(2)]:
            with pytest.raises(ConfigError, match=r"weights revision \w+, but rank 1 loaded"):
                loading.result()
