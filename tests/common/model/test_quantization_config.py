import json

import pytest

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import read_config
from kvrelay.storage.model_fingerprint import model_fingerprint

LLAMA = {
    "model_type": "llama",
    "vocab_size": 10,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = AWQ | {"quant_method": "gptq"}


def compressed(format="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.fixture
def read(tmp_path):
    def read(quantization_config, **changes):
        raw = LLAMA | {"quantization_config": quantization_config} | changes
        (tmp_path / "config.json").write_text(json.dumps(raw))
        return read_config(tmp_path / "config.json")

    return read


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("awq", "expected an object"),
        (
            {"quant_method": "bitsandbytes"},
            "'bitsandbytes' is not supported, only compressed-tensors",
        ),
        ({"quant_method": "modelopt"}, "'modelopt' is not supported"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "a block size must be"),
        (AWQ | {"version": "GEMV"}, "version 'GEMV' is not supported"),
        (AWQ | {"version": "marlin"}, "version 'marlin' is not supported"),
        (AWQ | {"format": "gemv_fast"}, "format 'gemv_fast' is not supported"),
        (AWQ | {"backend": "llm-awq"}, "'llm-awq' is not supported"),
        (AWQ | {"bits": 8}, "bits 8 is not supported, only 4"),
        (AWQ | {"group_size": 0}, "group_size must be a positive number"),
        (GPTQ | {"bits": 3}, "bits 3 is not supported, only 4, 8"),
        (GPTQ | {"bits": None}, "bits is missing"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin' is not supported"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format is not supported"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "zero points are ambiguous"),
        (GPTQ | {"rotation": "hadamard"}, "rotation is not supported"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter is not supported"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "bits 2 is not supported"),
        (GPTQ | {"dynamic": {"+:(": {}}}, r"'\(' is not a valid pattern"),
        (compressed("nvfp4-pack-quantized"), "format 'nvfp4-pack-quantized' is not supported"),
        (compressed("marlin-24"), "format 'marlin-24' is not supported"),
        (compressed("dense"), "format 'dense' is not supported"),
        (compressed("mixed-precision", type="float"), "num_bits 4 is not supported, only 8"),
        (compressed(strategy="tensor_group"), "strategy 'tensor_group' is not supported"),
        (compressed(strategy="group"), "group_size is missing"),
        (compressed(strategy="block"), "a block size must be"),
        (compressed(type="float", num_bits=8, symmetric=False), "symmetric False is not supported"),
        (compressed(dynamic=True), "dynamic is not supported"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config is"),
        (
            compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "'sparse-24-bitmask'",
        ),
        (compressed() | {"config_groups": {"W4A16": ["Linear"]}}, "config_groups.W4A16 must be"),
    ],
)
def test_what_is_unsupported_is_named(read, config, message):
    with pytest.raises(ConfigError, match=f"config.json: quantization_config: .*{message}"):
        read(config)


def test_what_leaves_the_weights_as_they_are_is_accepted(read):
    harmless = {
        "kv_cache_scheme": {"type": "float", "num_bits": 8},
        "sparsity_config": {"format": "dense", "sparsity_structure": "2:4"},
        "transform_config": {},
    }
    assert read(compressed() | harmless) == read(compressed())


def test_a_multimodal_model_may_declare_its_quantization_inside_or_beside_text_config(read):
    def gemma(beside, inside):
        text = LLAMA | {"num_key_value_heads": 2, "quantization_config": inside}
        return read(beside, model_type="gemma3", text_config=text).quantization

    assert gemma(AWQ, None) == gemma(None, AWQ) == gemma(AWQ, AWQ) == read(AWQ).quantization
    assert gemma(AWQ, None).method == "awq"
    with pytest.raises(ConfigError, match="differs from the quantization_config in text_config"):
        gemma(AWQ, GPTQ)


def test_quantization_leaves_the_fingerprint_to_the_architecture(read):
    assert read(None).quantization is None
    assert model_fingerprint(read(AWQ)) == model_fingerprint(read(None))
