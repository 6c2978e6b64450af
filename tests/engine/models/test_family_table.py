"""The table of families in docs/models.md: each "Yes" works, and each "No" is refused."""

import re
from pathlib import Path

import pytest
import torch

from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.registry import FAMILIES
from kvrelay.common.model.source import open_model
from kvrelay.engine.runner.cuda_graphs import can_capture
from tests.support.engines import check_logits, generate, logits_of, make_engine
from tests.support.models import random_tokens
from tests.support.quantized_checkpoints import QuantizedModel, compressed_config

PROMPT = random_tokens(20, 0) * 2


def read_table():
    """The table's rows by `model_type`. A row has its cells by the text of their headings."""
    page = (Path(__file__).parents[3] / "docs/models.md").read_text()
    lines = re.search(r"^\| Family \|.*?\n\n", page, re.MULTILINE | re.DOTALL)[0].strip()
    plain = re.sub(r"\[|\]\(.*?\)|`", "", lines)
    headings, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in plain.split("\n"))
    cells = [dict(zip(headings, row, strict=True)) for row in rows]
    return {name: row for row in cells for name in row["model_type"].split(", ")}


TABLE = read_table()
each_family = pytest.mark.parametrize("family", FAMILIES)


def engine_if_listed(model, family, column, **settings):
    """An engine with `settings`, or None where the table says "No" and `settings` are refused."""
    if TABLE[family][column] != "No":
        return make_engine(model, **settings)
    with pytest.raises(ConfigError):
        make_engine(model, **settings)
    return None


def test_the_table_has_every_family():
    assert TABLE.keys() - {"gemma3"} == FAMILIES.keys()  # "gemma3" is a vision model's type.


@pytest.mark.slow
@each_family
def test_cuda_graphs(tiny, family):
    config = open_model(ModelSettings(str(tiny(family).folder))).config
    assert can_capture(config, EngineSettings()) == (TABLE[family]["CUDA graphs"] == "Yes")


@pytest.mark.slow
@each_family
def test_speculation(tiny, family):
    model, how = tiny(family), {"logit_bias": ((97, 100.0), (98, 98.0)), "temperature": 1}
    if engine := engine_if_listed(model, family, "Speculation", speculative_algorithm="ngram"):
        plain = make_engine(model, speculative_algorithm="off")
        assert generate(engine, [PROMPT], 60, **how) == generate(plain, [PROMPT], 60, **how)
        assert engine.scheduler.totals.accepted_tokens


@pytest.mark.slow
@each_family
def test_hisparse_is_exact_while_it_selects_every_token(tiny, family):
    model = tiny(family, **{"sliding_window": None} if family in ("mistral", "mixtral") else {})
    if engine := engine_if_listed(model, family, "HiSparse", enable_hisparse=True):
        check_logits(engine, model, [PROMPT])


@pytest.mark.slow
@each_family
def test_int8_kv(tiny, family):
    model = tiny(family)
    if engine := engine_if_listed(model, family, "int8 KV", kv_cache_dtype="int8"):
        [output], [logits] = logits_of(engine, [PROMPT], 8)
        expected = model.logits(PROMPT, output)
        assert (torch.stack(logits) - expected).abs().median() < 0.1 * expected.std()


@pytest.mark.slow
@pytest.mark.parametrize("family", [f for f in FAMILIES if f != "gpt_oss"])
def test_quantized_safetensors(tiny, tmp_path, family):
    """Rounds each linear layer to int8. As published checkpoints do, it leaves routers alone."""
    source = tiny(family)
    original, packed, rounded = QuantizedModel(source.folder, None), {}, {}
    for name, weight in original.tensors.items():
        is_linear = weight.dim() == 2 and ".layers." in name and name.endswith(".weight")
        if is_linear and not re.search(r"\.gate\.|router|expert_gate|weights_proj", name):
            scale = weight.abs().amax(1, keepdim=True) / 127
            codes = (weight / scale).round()
            packed |= {name: codes.to(torch.int8), f"{name}_scale": scale}
            rounded[name] = codes * scale
    config = compressed_config({"num_bits": 8, "strategy": "channel"}, format="int-quantized")
    quantized = original.edited(tmp_path / "int8", packed, quantization_config=config)
    oracle = type(source)(original.edited(tmp_path / "rounded", rounded).folder)
    check_logits(make_engine(quantized, dtype="float32"), oracle, [PROMPT])
    [output], [logits] = logits_of(make_engine(quantized, tp_size=2), [PROMPT], 8)
    expected = oracle.logits(PROMPT, output)
    assert (torch.stack(logits) - expected).abs().median() < 0.1 * expected.std()
