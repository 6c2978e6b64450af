"""Which models a running cluster takes, and which it refuses."""

import asyncio
import json
import shutil

import pytest
import transformers

from kvrelay.cluster.rollout.model_check import (
    ModelRequirements,
    check_model,
    check_model_in_child,
    read_router_facts,
)
from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import open_model


def needs_of(model, *, has_template_file=False, **engine):
    source = open_model(ModelSettings(str(model.folder)))
    facts = read_router_facts(source, has_template_file=has_template_file)
    engines = {"decode": EngineSettings(**engine)}
    return ModelRequirements(facts, source.context_length, has_template_file, engines, False)


def edited(model, folder, name, **changes):
    path = shutil.copytree(model.folder, folder / "model") / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return ModelSettings(str(path.parent))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "in the tokenizer"),
        ("tokenizer_config.json", {"chat_template": "{{ messages }}"}, "in the chat template"),
        ("tokenizer_config.json", {"bos_token": "<|start|>"}, "start and end tokens"),
        ("generation_config.json", {"eos_token_id": [258, 5]}, "in the end tokens"),
        ("generation_config.json", {"temperature": 0.6}, "in the sampling defaults.*0.6"),
        ("config.json", {"vocab_size": 300}, "in vocab_size"),
        ("config.json", {"max_position_embeddings": 1024}, "supports 1024 positions"),
        ("config.json", {"num_hidden_layers": 1}, "--pp-size"),
    ],
)
def test_a_model_is_refused_if_the_cluster_would_misread_it(tiny, tmp_path, name, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        check_model(edited(tiny(), tmp_path, name, **changes), needs_of(tiny(), pp_size=2))


def test_a_longer_context_another_architecture_and_a_resaved_tokenizer_are_taken(tiny, tmp_path):
    settings = edited(tiny("qwen3"), tmp_path, "config.json", max_position_embeddings=4096)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny().folder, pad_token="<|pad|>")
    tokenizer(["a", "bc"], padding=True, truncation=True, max_length=9)  # As a trainer leaves it.
    tokenizer.save_pretrained(settings.model)
    checked = check_model(settings, needs_of(tiny()))
    assert checked.settings == ModelSettings(settings.model, context_length=2048)
    assert checked.fingerprint.startswith("qwen3-")


def test_the_models_own_template_does_not_matter_beside_a_template_file(tiny, tmp_path):
    settings = edited(tiny(), tmp_path, "tokenizer_config.json", chat_template="{{ messages }}")
    assert check_model(settings, needs_of(tiny(), has_template_file=True)).commit is None


def test_missing_weights_and_a_revision_of_a_folder_are_refused(tiny, tmp_path):
    (shutil.copytree(tiny().folder, tmp_path / "model") / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"has no model\.safetensors"):
        check_model(ModelSettings(str(tmp_path / "model")), needs_of(tiny()))
    with pytest.raises(ConfigError, match="--revision is for a model on Hugging Face"):
        check_model(ModelSettings(str(tiny().folder), "v2"), needs_of(tiny()))


@pytest.mark.slow
def test_the_child_process_gives_the_same_answers(tiny):
    settings, needs = ModelSettings(str(tiny().folder)), needs_of(tiny())
    assert asyncio.run(check_model_in_child(settings, needs)) == check_model(settings, needs)
    with pytest.raises(ConfigError, match="/no/model does not exist"):
        asyncio.run(check_model_in_child(ModelSettings("/no/model"), needs))
