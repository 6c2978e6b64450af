"""Checkpoints in the forms that their makers publish, which transformers does not save itself."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvrelay.common.errors import ConfigError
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
