"""Checkpoints in the forms that their makers publish, which transformers does not save itself."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvrelay.common.errors import ConfigError
from kvrelay.engine.weights.safetensors_checkpoint import _WeightFile
from tests.support.engines import check_logits, logits_of, make_engine
from tests.support.models import CURRENT_MODELS, Model, random_tokens
from tests.support.needs import need_compiler

PROMPTS = [random_tokens(length, 0) for length in (3, 70)]
BLOCK = 16  # Of FP8's scales. The published checkpoint has 128.


def rewritten(model, folder, tensors=None, config=None):
    """A copy of `model` with other tensors, or with another config.json."""
    shutil.copytree(model.folder, folder)
    if tensors:
        save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return Model(folder)


def files_of(model):
    tensors = load_file(model.folder / "model.safetensors", backend="pread")
    return tensors, json.loads((model.folder / "config.json").read_text())


@pytest.fixture(scope="module")
def mxfp4(tiny, tmp_path_factory):
    """gpt-oss with MXFP4 experts, and with the weights that transformers decodes from those."""
    source, root = tiny("gpt_oss"), tmp_path_factory.mktemp("mxfp4")
    decoded, config = files_of(source)
    packed = dict(decoded)
    torch.manual_seed(0)
    for name in [name for name in decoded if name.endswith(("gate_up_proj", "down_proj"))]:
        count, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    return rewritten(source, root / "packed", packed, config), rewritten(
        source, root / "decoded", decoded
    )


@pytest.mark.parametrize("ranks", [{}, {"tp_size": 2}, {"tp_size": 2, "ep_size": 2}], ids=str)
def test_gpt_oss_with_mxfp4_experts_equals_transformers(mxfp4, ranks):
    packed, decoded = mxfp4
    check_logits(make_engine(packed, dtype="float32", **ranks), decoded, PROMPTS)


def test_mxfp4_experts_stay_quantized_and_close(mxfp4, caplog):
    need_compiler()
    packed, decoded = mxfp4
    engine = make_engine(packed)
    assert (engine.info.quantization, engine.info.dtype) == ("mxfp4", "bfloat16")
    assert "dequantized" not in caplog.text
    [output], [logits] = logits_of(engine, PROMPTS[:1], 12)
    expected = decoded.logits(PROMPTS[0], output)
    assert (torch.stack(logits) - expected).abs().median() < 0.05 * expected.std()


@pytest.mark.parametrize(
    ("suffix", "change", "problem"),
    [
        ("scales", lambda x: x.fill_(255), "not a number"),
        ("scales", lambda x: None, "lack .*down_proj_scales"),
        ("blocks", lambda x: x[:, 1:], "config.json implies"),
    ],
)
def test_damaged_mxfp4_is_refused(mxfp4, tmp_path, suffix, change, problem):
    tensors, _ = files_of(mxfp4[0])
    name = f"model.layers.1.mlp.experts.down_proj_{suffix}"
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed
    with pytest.raises(ConfigError, match=problem):
        make_engine(rewritten(mxfp4[0], tmp_path / "damaged", tensors))


def test_gpt_oss_whose_config_names_no_dtype_is_hashed_only_once(mxfp4, tmp_path, monkeypatch):
    _, config = files_of(mxfp4[0])
    del config["dtype"]
    scanned, scan = [], _WeightFile.scan
    monkeypatch.setattr(_WeightFile, "scan", lambda file: scanned.append(file) or scan(file))
    engine = make_engine(rewritten(mxfp4[0], tmp_path / "published", config=config))
    assert (engine.info.dtype, len(scanned)) == ("bfloat16", 1)


def unstacked(tensors, suffixes):
    """gpt-oss's tensors with a module for each expert's matrix, as quantizers save them."""
    for name in [name for name in tensors if name.endswith(suffixes)]:
        prefix, _, stack_name = name.rpartition(".")
        kind = "bias" if name.endswith("_bias") else "weight"
        for number, stored in enumerate(tensors.pop(name)):
            rows = stored if kind == "bias" else stored.T
            is_down = stack_name.startswith("down")
            parts = {"down": rows} if is_down else {"gate": rows[::2], "up": rows[1::2]}
            tensors |= {f"{prefix}.{number}.{n}_proj.{kind}": x.clone() for n, x in parts.items()}
    return tensors


def test_gpt_oss_with_a_module_for_each_expert_keeps_the_biases(tiny, tmp_path):
    source = tiny("gpt_oss")
    tensors = unstacked(files_of(source)[0], ("_proj", "_proj_bias"))
    engine = make_engine(rewritten(source, tmp_path / "modules", tensors), tp_size=2)
    check_logits(engine, source, PROMPTS)


def test_stacked_biases_beside_unstacked_experts_are_refused(tiny, tmp_path):
    source = tiny("gpt_oss")
    with pytest.raises(ConfigError, match="stacked biases"):
        make_engine(rewritten(source, tmp_path / "m", unstacked(files_of(source)[0], "_proj")))


_CHANNEL_FP8 = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"type": "float"}}},
}
_BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}


def with_fp8_stacks(source, tensors, folder, quantization):
    """Return the model with FP8 stacks of experts, and the model with their decoded weights."""
    packed, decoded = dict(tensors), dict(tensors)
    for name, stack in tensors.items():
        if stack.dim() == 3 and "conv1d" not in name:
            block = (BLOCK, BLOCK) if quantization is _BLOCK_FP8 else (1, stack.shape[2])
            scales = torch.nn.functional.max_pool2d(stack.abs(), block, ceil_mode=True) / 448
            wide = scales.kron(torch.ones(1, *block))[:, : stack.shape[1], : stack.shape[2]]
            packed[name] = (stack / wide).to(torch.float8_e4m3fn)
            packed[f"{name}_scale_inv" if quantization is _BLOCK_FP8 else f"{name}_scale"] = scales
            decoded[name] = packed[name].float() * wide
    config = files_of(source)[1] | {"quantization_config": quantization}
    quantized = rewritten(source, folder / "fp8", packed, config)
    return quantized, rewritten(source, folder / "decoded", decoded)


@pytest.mark.parametrize(
    ("name", "quantization"), [("granite_moe", _CHANNEL_FP8), ("gemma4_moe", _BLOCK_FP8)]
)
def test_stacks_of_fp8_experts_equal_transformers(tiny, tmp_path, name, quantization):
    source = tiny(**CURRENT_MODELS[name])
    packed, decoded = with_fp8_stacks(source, files_of(source)[0], tmp_path, quantization)
    engine = make_engine(packed, dtype="float32", tp_size=2)
    assert engine.info.quantization == quantization["quant_method"]
    check_logits(engine, decoded, PROMPTS)


def test_transposed_stacks_of_fp8_experts_are_refused(tiny, tmp_path):
    source = tiny("gpt_oss")
    packed, _ = with_fp8_stacks(source, files_of(source)[0], tmp_path, _BLOCK_FP8)
    with pytest.raises(ConfigError, match="is a quantized stack of experts"):
        make_engine(packed)


@pytest.mark.parametrize("ranks", [{}, {"tp_size": 2, "ep_size": 2}], ids=str)
def test_deepseek_v32_in_block_fp8_with_its_published_config_equals_transformers(
    tiny, tmp_path, ranks
):
    scaling = {
        "factor": 4,
        "original_max_position_embeddings": 512,
        "mscale": 1,
        "mscale_all_dim": 1,
    }
    source = tiny("deepseek_v32", rope_parameters=scaling | {"rope_type": "yarn"})
    decoded, config = files_of(source)
    packed = dict(decoded)
    unquantized = ("embed_tokens", "lm_head", "mlp.gate.", "weights_proj")
    for name, weight in decoded.items():
        if weight.dim() == 2 and not any(part in name for part in unquantized):
            scales = torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0]
            scales = (scales / 448).log2().ceil().exp2()  # "ue8m0" scales are powers of two.
            wide = scales.kron(torch.ones(BLOCK, BLOCK))[: len(weight), : weight.shape[1]]
            packed[name], packed[f"{name}_scale_inv"] = (
                (weight / wide).to(torch.float8_e4m3fn),
                scales,
            )
            decoded[name] = packed[name].float() * wide
    packed["model.layers.3.input_layernorm.weight"] = torch.ones(96)  # Multi-token prediction.
    saved_only = ("rope_parameters", "mlp_layer_types", "layer_types", "dtype", "num_mtp_layers")
    config = {key: value for key, value in config.items() if key not in saved_only} | {
        "rope_scaling": scaling | {"type": "yarn", "beta_fast": 32, "beta_slow": 1},
        "rope_theta": 10000,
        "ep_size": 1,
        "moe_layer_freq": 1,
        "num_nextn_predict_layers": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "torch_dtype": "bfloat16",
        "quantization_config": {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "quant_method": "fp8",
            "scale_fmt": "ue8m0",
            "weight_block_size": [BLOCK, BLOCK],
        },
    }
    engine = make_engine(
        rewritten(source, tmp_path / "fp8", packed, config), dtype="float32", **ranks
    )
    check_logits(engine, rewritten(source, tmp_path / "decoded", decoded), PROMPTS)


_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
_GEMMA_VISION = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8}


@pytest.mark.parametrize(
    ("name", "wrapper", "vision"),
    [
        ("qwen3_5", "qwen3_5", _QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe", _QWEN_VISION),
        ("gemma4_moe", "gemma4", _GEMMA_VISION),
    ],
)
def test_the_language_model_of_a_vision_model_is_served(tiny, tmp_path, name, wrapper, vision):
    text = tiny(**CURRENT_MODELS[name])
    config = transformers.AutoConfig.for_model(
        wrapper,
        text_config=text.oracle.config.to_dict(),
        vision_config=vision,
        tie_word_embeddings=False,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.oracle.model.state_dict())
    whole.lm_head.load_state_dict(text.oracle.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    check_logits(make_engine(Model(tmp_path)), text, PROMPTS)


def test_qwen3_5_with_stacked_experts_equals_transformers(tiny, tmp_path):
    source = tiny("qwen3_5_moe_text")
    stacked = rewritten(source, tmp_path / "stacked", source.oracle.state_dict())
    assert "model.layers.0.mlp.experts.gate_up_proj" in files_of(stacked)[0]
    check_logits(make_engine(stacked, tp_size=2), source, PROMPTS)


def test_gemma4_with_its_published_keys_for_global_heads_equals_transformers(tiny, tmp_path):
    source = tiny(**CURRENT_MODELS["gemma4_moe"])
    _, config = files_of(source)
    del config["per_layer_config"]
    config |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    check_logits(make_engine(rewritten(source, tmp_path / "m", config=config)), source, PROMPTS)
