"""The engine against transformers, on tiny random weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.common.errors import ConfigError
from tests.support.engines import generate, logits_of, make_engine
from tests.support.models import Model, random_tokens
from tests.support.needs import need_compiler
from tests.support.programs import run

TRAINED = {"original_max_position_embeddings": 256}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 2.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
    "yarn": {"factor": 8.0, **TRAINED},
    "longrope": {
        "short_factor": [1 + i / 4 for i in range(8)],
        "long_factor": [4.0] * 8,
        **TRAINED,
    },
}
ODD_YARN = {"truncate": False, "beta_fast": 8, "beta_slow": 2, "mscale": 2.0, "mscale_all_dim": 0.5}


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **ROPES[kind], **more}}


MODELS = {
    "llama": ("llama", {}),
    "tied, sharded": ("llama", {"tie_word_embeddings": True, "shard": "200KB"}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "odd sizes": ("mistral", {"hidden_size": 51, "intermediate_size": 33, "head_dim": 10}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral window": ("mistral", {"sliding_window": 21}),
    "qwen2": ("qwen2", {}),
    "qwen2 window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3 odd yarn": ("qwen3", rope("yarn", **ODD_YARN)),
    "qwen2 yarn": ("qwen2", rope("yarn", attention_factor=1.3)),
    **{kind: ("llama", rope(kind)) for kind in ROPES},
}


def assert_logits_match(engine, model, tolerance=5e-4):
    prompts = [random_tokens(length, 0) for length in (1, 5, 33, 150)]
    for prompt, output, rows in zip(prompts, *logits_of(engine, prompts, 6), strict=True):
        expected = model.logits(prompt, output)
        torch.testing.assert_close(torch.stack(rows), expected, atol=tolerance, rtol=0)


def edited(model, folder, **changes):
    shutil.copytree(model.folder, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return Model(folder)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("name", MODELS)
def test_float32_logits_equal_transformers(tiny, name, kernels):
    model = tiny(MODELS[name][0], **MODELS[name][1])
    assert_logits_match(make_engine(model, cpu_kernels=kernels, chunked_prefill_size=40), model)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.1), ("bfloat16", 0.8)])
def test_16_bit_logits_are_close_to_transformers(tiny, dtype, tolerance, kernels):
    assert_logits_match(make_engine(tiny(), dtype=dtype, cpu_kernels=kernels), tiny(), tolerance)


def test_rope_settings_in_the_older_form_are_read(tiny, tmp_path):
    scaling = {"type": "yarn", **ROPES["yarn"]}
    old = {"rope_parameters": None, "rope_theta": 777, "rope_scaling": scaling}
    model = edited(tiny("qwen2"), tmp_path / "old", **old)
    assert_logits_match(make_engine(model), model)


@pytest.mark.parametrize("family", ["llama", "mistral"])  # Mistral's window is 128 tokens too.
def test_linear_rope_scaling_stretches_the_context(tiny, tmp_path, family):
    scaling = {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 4}}
    short = {"max_position_embeddings": 128, "sliding_window": 128 if family == "mistral" else None}
    model = edited(tiny(family), tmp_path / "model", **scaling, **short)
    engine, prompt = make_engine(model), random_tokens(300, 0)
    assert engine.info.context_length == 512
    model.assert_greedy(prompt, generate(engine, [prompt], 8)[0], 8)


@pytest.mark.parametrize(("page_size", "chunk"), [(1, 3), (5, 7), (16, 16), (64, 1), (16, 1000)])
def test_greedy_output_holds_for_any_pages_chunks_and_cache_state(tiny, page_size, chunk):
    engine = make_engine(tiny(), page_size=page_size, chunked_prefill_size=chunk)
    lengths = {1, 2, max(page_size - 1, 1), page_size, page_size + 1, 2 * page_size, chunk + 2}
    prompts = [random_tokens(length, 1) for length in lengths]
    for _ in ("cold", "warm"):
        for prompt, output in zip(prompts, generate(engine, prompts, 10), strict=True):
            tiny().assert_greedy(prompt, output, 10)
    assert engine.scheduler.totals.hit_tokens > 0


@pytest.mark.slow
def test_bfloat16_logits_of_the_real_model_have_the_same_bits_however_computed(smollm):
    need_compiler()
    prompts = [random_tokens(length, 2) for length in (1, 17, 34, 140)]
    alone = make_engine(smollm, chunked_prefill_size=512)
    expected = [torch.stack(logits_of(alone, [prompt], 60)[1][0]) for prompt in prompts]
    crowded = make_engine(smollm, chunked_prefill_size=32, max_total_tokens=320, threads=2)
    for _ in ("cold", "warm"):
        for rows, wanted in zip(logits_of(crowded, prompts, 60)[1], expected, strict=True):
            assert torch.equal(torch.stack(rows), wanted)
    assert crowded.info.dtype == "bfloat16"
    assert crowded.scheduler.totals.retractions > 0
    assert crowded.scheduler.totals.hit_tokens > 0


def test_the_weights_revision_follows_the_weights_and_not_their_files(tiny):
    models = (tiny(), tiny(shard="200KB"), tiny(seed=1))
    same, resharded, other = (make_engine(model).info.weights_revision for model in models)
    assert same == resharded != other


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"intermediate_size": 64}, {}, r"gate_proj.weight has the shape \(136, 96\)"),
        ({"num_hidden_layers": 4}, {}, "lack model.layers.3"),
        ({"num_hidden_layers": 2}, {}, "more layers than the 2 that config.json declares"),
        ({"num_hidden_layers": 1, "num_nextn_predict_layers": 1}, {}, "more layers than the 2"),
        ({}, {"max_total_tokens": 15}, "at least one page"),
        ({}, {"max_total_tokens": 10**13}, "MiB is free"),
    ],
)
def test_what_cannot_load_is_named(tiny, tmp_path, changes, settings, message):
    with pytest.raises(ConfigError, match=message):
        make_engine(edited(tiny(), tmp_path / "model", **changes), **settings)


def test_layers_that_are_declared_for_multi_token_prediction_are_left_out(tiny, tmp_path):
    model = edited(tiny(), tmp_path / "model", num_hidden_layers=2, num_nextn_predict_layers=1)
    assert_logits_match(make_engine(model), model)


def with_tensor(model, name, change):
    path = model.folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file({**tensors, name: change(tensors[name])}, path)
    return model


def test_a_head_in_the_weights_overrules_tying(tiny, tmp_path):
    model = edited(tiny(), tmp_path / "model", tie_word_embeddings=True)
    assert_logits_match(make_engine(model), model)


def test_integer_weights_are_refused(tiny, tmp_path):
    model = with_tensor(edited(tiny(), tmp_path / "model"), "lm_head.weight", torch.Tensor.char)
    with pytest.raises(ConfigError, match="int8: quantized"):
        make_engine(model)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_give_no_token(tiny, tmp_path, temperature):
    model = with_tensor(
        edited(tiny(), tmp_path / "model"), "model.norm.weight", lambda w: w * torch.nan
    )
    assert generate(make_engine(model), [[1, 2]], 4, temperature=temperature) == [[]]


def test_cut_off_and_missing_weights_are_named(tiny, tmp_path):
    model = edited(tiny(), tmp_path / "model")
    weights = model.folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ConfigError, match="cannot read the weights"):
        make_engine(model)
    weights.unlink()
    with pytest.raises(ConfigError, match="Only safetensors"):
        make_engine(model)


def test_the_engine_generates_without_the_libraries_of_the_cluster(tiny):
    script = """
import pathlib, sys, types
sys.modules.update(dict.fromkeys(["ray", "zmq", "msgspec", "grpc", "google", "transformers"]))
from tests.support.engines import generate, make_engine
print(generate(make_engine(types.SimpleNamespace(folder=sys.argv[1])), [[5, 6]], 4)[0])
"""
    result = run("python", "-c", script, tiny().folder)
    assert result.returncode == 0, result.stderr
    tiny().assert_greedy([5, 6], json.loads(result.stdout), 4)
