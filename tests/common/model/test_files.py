"""Finding the weights in folders as people leave them."""

import json
import shutil

import pytest

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import open_model
from tests.support.engines import generate, make_engine
from tests.support.hub import NAME
from tests.support.models import Model, random_tokens


def saved_in_shards_and_then_whole(tiny, folder, *, keep_shards):
    shutil.copytree(tiny(shard="200KB").folder, folder)
    for shard in [] if keep_shards else folder.glob("*.safetensors"):
        shard.unlink()
    shutil.copy(tiny(seed=1).folder / "model.safetensors", folder)
    return Model(folder)


@pytest.mark.parametrize("keep_shards", [False, True])
def test_a_leftover_index_is_passed_over_as_transformers_does(tiny, tmp_path, keep_shards):
    model = saved_in_shards_and_then_whole(tiny, tmp_path / "model", keep_shards=keep_shards)
    prompt = random_tokens(30, "index")
    model.assert_greedy(prompt, generate(make_engine(model), [prompt], 8)[0], 8)


@pytest.mark.parametrize("keep_shards", [False, True])
def test_a_leftover_index_on_the_hub_downloads_no_shard(hub, tiny, tmp_path, keep_shards):
    hub.folder = saved_in_shards_and_then_whole(
        tiny, tmp_path / "model", keep_shards=keep_shards
    ).folder
    (source := open_model(ModelSettings(NAME))).fetch_weights()
    assert [path.name for path in source.folder.glob("*.safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize("on_hub", [False, True], ids=["folder", "hub"])
@pytest.mark.parametrize("with_base", [False, True], ids=["alone", "beside the base"])
def test_a_lora_adapter_is_refused_with_how_to_merge_it(hub, tiny, tmp_path, with_base, on_hub):
    (folder := tmp_path / "model").mkdir()
    if with_base:
        shutil.copytree(tiny().folder, folder, dirs_exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 8}))
    shutil.copy(tiny().folder / "model.safetensors", folder / "adapter_model.safetensors")
    hub.folder = folder
    with pytest.raises(ConfigError, match=r"holds a LoRA adapter.*merge_and_unload"):
        open_model(ModelSettings(NAME if on_hub else str(folder)))
