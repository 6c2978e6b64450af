"""A model never samples its `suppress_tokens`. Gemma 4 12B otherwise writes `<audio|>` in text."""

import json
import shutil

import pytest
import torch
import transformers

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import open_model
from tests.support.engines import generate, make_engine
from tests.support.gguf_files import write_gguf
from tests.support.models import VOCAB_SIZE, Model, random_tokens
from tests.support.needs import need_module

PROMPT, LENGTH = random_tokens(9, "suppressed"), 6


def suppressing(model, folder, tokens):
    shutil.copytree(model.folder, folder)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": tokens}))
    return Model(folder)


def greedy(model, **options):
    config = transformers.GenerationConfig(max_new_tokens=LENGTH, eos_token_id=-1, **options)
    return model.oracle.generate(torch.tensor([PROMPT]), config)[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize(
    ("family", "form"),
    [("gemma4_unified_text", "safetensors"), ("gemma4_text", "gguf"), ("llama", "mlx")],
)
def test_greedy_output_avoids_the_tokens_as_in_transformers(tiny, tmp_path, family, form):
    original = tiny(family)
    tokens = greedy(original)[:2]
    listed = [*tokens, VOCAB_SIZE + 5]  # transformers ignores an id outside the vocabulary.
    if form == "gguf":
        metadata = {"tokenizer.ggml.suppress_tokens": listed}
        model = write_gguf(original, tmp_path / "model.gguf", metadata=metadata)
    else:
        model = suppressing(original, tmp_path / "model", listed)
    if form == "mlx":
        need_module("mlx", "mlx")
    engine = make_engine(model, device="mlx" if form == "mlx" else "cpu")
    assert generate(engine, [PROMPT], LENGTH) == [greedy(original, suppress_tokens=tokens)]


@pytest.mark.parametrize("tokens", [7, ["<audio|>"], [-1]], ids=str)
def test_a_list_that_is_not_of_token_ids_is_refused(tiny, tmp_path, tokens):
    model = suppressing(tiny(), tmp_path / "model", tokens)
    with pytest.raises(ConfigError, match="suppress_tokens must be a list of token ids"):
        open_model(ModelSettings(str(model.folder)))
