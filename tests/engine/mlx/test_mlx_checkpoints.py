"""Checkpoints as mlx-lm saves them. The oracle is transformers, on what MLX dequantizes."""

import json
import shutil

import pytest

from kvrelay.common.errors import ConfigError
from tests.support.engines import generate, make_engine
from tests.support.models import Model, random_tokens

PROMPT = random_tokens(24, "quantized")
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
MIXED = {"model.layers.1.mlp.down_proj": {"bits": 8, "group_size": 32}, "lm_head": False}


def quantized(model, root, declared, scales_dtype="float32"):
    """The quantized checkpoint, and a plain one with the dequantized weights."""
    import mlx.core as mx

    packed, plain = {}, mx.load(str(model.folder / "model.safetensors"))
    for name, weight in plain.items():
        module = name.removesuffix(".weight")
        if weight.ndim == 1 or not (own := declared.get(module, declared)):
            packed[name] = weight
            continue
        scheme = {"bits": own["bits"], "group_size": own["group_size"]}
        words, scales, biases = mx.quantize(weight.astype(getattr(mx, scales_dtype)), **scheme)
        packed |= {name: words, f"{module}.scales": scales, f"{module}.biases": biases}
        plain[name] = mx.dequantize(
            words, scales.astype(mx.float32), biases.astype(mx.float32), **scheme
        )
    models = []
    for name, tensors in ("packed", packed), ("plain", plain):
        folder = shutil.copytree(model.folder, root / name)
        mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "mlx"})
        models.append(Model(folder))
    declare(models[0], quantization=declared, quantization_config=declared)
    return models


def declare(model, **keys):
    path = model.folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize(
    ("declared", "changes"),
    [
        ({"bits": 4, "group_size": 64, "mode": "affine"}, {"family": "qwen2"}),
        ({"bits": 8, "group_size": 32}, {"tie_word_embeddings": True}),
        ({"bits": 4, "group_size": 64, **MIXED}, {}),
    ],
    ids=["4 bits", "8 bits", "mixed"],
)
def test_mlx_and_torch_give_the_tokens_of_the_dequantized_weights(
    tiny, tmp_path, declared, changes
):
    packed, plain = quantized(tiny(**SHAPE, **changes), tmp_path, declared, "float16")
    engines = [make_engine(packed, device=device, dtype="float32") for device in ("mlx", "cpu")]
    assert engines[0].info.identity == engines[1].info.identity
    assert engines[0].info.quantization == "mlx"
    for engine in engines:
        plain.assert_greedy(PROMPT, generate(engine, [PROMPT], 12)[0], 12)


@pytest.mark.parametrize("device", ["mlx", "cpu"])
@pytest.mark.parametrize("scales_dtype", ["float16", "bfloat16"])
def test_16_bit_products_stay_close_to_the_dequantized_weights(
    tiny, tmp_path, device, scales_dtype
):
    packed, plain = quantized(tiny(**SHAPE), tmp_path, {"bits": 4, "group_size": 64}, scales_dtype)
    declare(packed, quantization_config=None)  # As older versions of mlx-lm save it.
    [output] = generate(make_engine(packed, device=device, dtype="float16"), [PROMPT], 8)
    logits = plain.logits(PROMPT, output)
    assert (logits.max(-1).values - logits[range(8), output]).max() < 0.2


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"bits": 3}, "bits 3 is not supported, only 4, 8"),
        ({"mode": "mxfp4"}, "mode 'mxfp4' is not supported"),
        ({"bits": 8}, r"embed_tokens.weight has the shape \(259, 8\), but config.json implies"),
        ({"group_size": 128}, "has 64 inputs, not whole groups of 128"),
    ],
)
def test_a_wrong_or_unsupported_declaration_names_its_cause(tiny, tmp_path, wrong, cause):
    declared = {"bits": 4, "group_size": 64}
    packed, _ = quantized(tiny(**SHAPE), tmp_path, declared)
    declare(packed, quantization=declared | wrong)
    with pytest.raises(ConfigError, match=cause):
        make_engine(packed, device="mlx")
