"""Each quantized safetensors format, against the library that wrote it and against transformers."""

import functools
import json
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import read_config
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from kvrelay.engine.tiers.assembly import storage_key_origin
from kvrelay.engine.weights.safetensors_checkpoint import SafetensorsCheckpoint
from tests.support.engines import logits_of, make_engine
from tests.support.models import VOCAB_SIZE, Model, random_tokens
from tests.support.needs import need_compiler
from tests.support.quantized_checkpoints import (
    DOWN,
    MATRICES,
    PACKED,
    SHAPE,
    QuantizedModel,
    compressed_config,
    compressed_model,
    draw_matrix,
    packed_model,
    with_transformers_weights,
)


def group(targets=("Linear",), activations=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": activations}


FP8, INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}
W4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
COMPRESSED = {
    "fp8 tensor": [group(activations=FP8, **FP8, strategy="tensor")],
    "fp8 channel": [group(**FP8, strategy="channel")],
    "fp8 block": [group(activations=FP8, **FP8, strategy="block", block_structure=[16, 32])],
    "w8a8": [group(activations=INT8, **INT8, strategy="channel")],
    "w8a8 asymmetric": [group(activations=INT8, **INT8, strategy="channel", symmetric=False)],
    "w8a16 tensor": [group(**INT8, strategy="tensor", symmetric=False)],
    "w8a16 asymmetric": [group(**INT8, strategy="group", group_size=32, symmetric=False)],
    "w4a16": [group(**W4, actorder="weight")],
    "w4a16 asymmetric": [group(**W4, symmetric=False)],
    "w4a16 small groups": [group(**W4 | {"group_size": 16})],
    "mixed": [
        group(["Linear", "Embedding"], **W4),
        group([r"re:.*mlp\."], INT8, **INT8, strategy="tensor"),
        group([DOWN, "re:.*k_proj"], **INT8, strategy="channel", symmetric=False),
    ],
    "int4 and fp8": [
        group(["re:.*[qkvo]_proj"], **W4),
        group(["re:.*(gate|up|down)_proj"], FP8, **FP8, strategy="channel"),
    ],
}
CASES = [*PACKED, *COMPRESSED, "fp8 method"]
WITHOUT_BLOCKS = "fp8", "act_order", "small groups"


@pytest.fixture(scope="module")
def quantized(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")

    @functools.cache
    def make(case):
        if case in PACKED:
            return packed_model(tiny, root, case)
        if case == "fp8 method":  # DeepSeek's and Qwen's names, which transformers reads by itself.
            model = make("fp8 block")
            scales = {name: t for name, t in model.tensors.items() if name.endswith("_scale")}
            inverse = {
                f"{m}.weight_scale_inv": scales[f"{m}.weight_scale"].float() for m in MATRICES
            }
            config = {"quant_method": "fp8", "weight_block_size": [16, 32]}
            model = model.edited(
                root / case, dict.fromkeys(scales) | inverse, quantization_config=config
            )
            options = transformers.FineGrainedFP8Config(dequantize=True)
            return with_transformers_weights(tiny(**SHAPE), model.folder, options)
        groups = {f"group_{index}": group for index, group in enumerate(COMPRESSED[case])}
        ignore = ["re:.*v_proj"] if case == "mixed" else ["lm_head"]
        return compressed_model(tiny(**SHAPE), root / case, groups, ignore)

    return make


def opened(model):
    quantization = read_config(model.folder / "config.json").quantization
    return SafetensorsCheckpoint(model.folder, torch.float32, torch.device("cpu"), quantization)


def assert_same_weights(model):
    checkpoint = opened(model)
    for name, expected in model.dequantized.oracle.state_dict().items():
        assert torch.equal(checkpoint.read(name, *expected.shape), expected), name


def assert_same_output(model, **flags):
    engine = make_engine(model, dtype="float32", **flags)
    prompts = [random_tokens(length, 0) for length in (3, 40)]
    for prompt, output, rows in zip(prompts, *logits_of(engine, prompts, 6), strict=True):
        expected = model.dequantized.logits(prompt, output)
        model.dequantized.assert_greedy(prompt, output, 6, expected)
        torch.testing.assert_close(torch.stack(rows), expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_every_weight_is_exactly_the_librarys(quantized, case):
    assert opened(quantized(case)).read_quantized(f"{DOWN}.weight", *MATRICES[DOWN])
    assert_same_weights(quantized(case))


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_float32_output_equals_transformers(quantized, case, tp_size):
    assert_same_output(quantized(case), tp_size=tp_size)


@pytest.mark.parametrize("case", ["awq", "gptq", "gptq_8_bits", "w8a8", "fp8 method", "mixed"])
@pytest.mark.parametrize("tp_size", [1, 2])
def test_the_default_path_keeps_integers_and_stays_near_transformers(quantized, case, tp_size):
    need_compiler()
    model, prompt = quantized(case), random_tokens(20, 0)
    with mock.patch.object(
        CpuKernels, "linear", autospec=True, side_effect=CpuKernels.linear
    ) as dense:
        engine = make_engine(model, tp_size=tp_size)
    # Only the embedding and the output head have a row for each token.
    dense_matrices = [call for call in dense.call_args_list if len(call.args[1]) != VOCAB_SIZE]
    assert len(dense_matrices) == tp_size * {"fp8 method": 4, "mixed": 1}.get(case, 0)
    [output], [rows] = logits_of(engine, [prompt], 4)
    expected = model.dequantized.logits(prompt, output)
    assert (torch.stack(rows) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "granitemoehybrid"])
def test_other_families_equal_transformers(tiny, tmp_path, family):
    groups = {"group_0": group(num_bits=4, strategy="channel", symmetric=False)}
    assert_same_output(compressed_model(tiny(family), tmp_path / "model", groups), tp_size=2)


def test_deepseek_in_blocks_that_overhang_its_matrices_equals_transformers(tiny, tmp_path):
    source, changed, expected = QuantizedModel(tiny("deepseek_v32").folder, None), {}, {}
    generator = torch.Generator().manual_seed(0)
    for name, weight in source.tensors.items():
        if weight.dim() == 2 and ".layers." in name and not name.endswith("gate.weight"):
            outputs, inputs = weight.shape
            scales = torch.rand(-(-outputs // 16), -(-inputs // 64), generator=generator) + 0.5
            changed[name], changed[f"{name}_scale_inv"] = weight.to(torch.float8_e4m3fn), scales
            spread = torch.kron(scales, torch.ones(16, 64))[:outputs, :inputs]
            expected[name] = changed[name].float() * spread
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 64]}
    folder = source.edited(tmp_path / "fp8", changed, quantization_config=config).folder
    dequantized = Model(source.edited(tmp_path / "float32", expected).folder)
    assert_same_output(QuantizedModel(folder, dequantized), tp_size=2)


def weights_of(blocks):
    """Decode INT4 or INT8 blocks as `engine/kernels/blocks.py` describes them."""
    scales, offsets = blocks.data[..., :8].contiguous().view(torch.float32).split(1, -1)
    codes = blocks.data[..., 8:]
    if blocks.format_name == "INT4":
        runs = codes.unflatten(-1, (-1, 16))
        codes = torch.cat([runs & 15, runs >> 4], -1).flatten(-2)
    return (scales * codes - offsets).flatten(1)


@pytest.mark.parametrize("case", CASES)
def test_any_rows_of_any_rows_have_their_weights_and_blocks(quantized, case):
    model, name = quantized(case), f"{DOWN}.weight"
    matrix = opened(model).read_quantized(name, *MATRICES[DOWN])
    weight, whole = model.dequantized.oracle.state_dict()[name], matrix.blocks()
    assert (whole is None) == any(word in case for word in WITHOUT_BLOCKS)

    @given(st.lists(st.integers(0, 63), min_size=4, max_size=4).map(sorted))
    @settings(max_examples=20)
    def check(cuts):
        outer, first, last, end = cuts
        shard = matrix.take_rows(range(outer, end + 1))
        chunk = shard.take_rows(range(first - outer, last + 1 - outer))
        assert chunk.shape == (last + 1 - first, 160)
        assert torch.equal(chunk.dequantize(), weight[first : last + 1])
        if whole:
            blocks = chunk.blocks()
            assert (blocks.format_name, blocks.block_inputs) == (
                whole.format_name,
                whole.block_inputs,
            )
            assert torch.equal(weights_of(blocks), weight[first : last + 1])

    check()


def test_a_gptq_zero_point_of_0_survives_the_first_layout(quantized, tmp_path):
    model = quantized("gptq_v2")
    # GPTQModel saves its default layout by this subtraction, in which a 0 borrows from a neighbor.
    zeros = {name: t - 0x11111111 for name, t in model.tensors.items() if name.endswith("qzeros")}
    config = model.config | {"checkpoint_format": "gptq"}
    assert_same_weights(model.edited(tmp_path / "v1", zeros, quantization_config=config))


@pytest.mark.parametrize(
    ("case", "name", "content"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_an_older_checkpoint_has_its_settings_in_another_file(
    quantized, tmp_path, case, name, content
):
    model = quantized(case).edited(tmp_path / "model", quantization_config=None)
    with pytest.raises(
        ConfigError, match=r"is quantized, but config\.json has no quantization_config"
    ):
        make_engine(model)
    (model.folder / name).write_text(json.dumps(content), encoding="utf-8-sig")
    assert_same_output(model)


def test_gptq_may_give_some_modules_other_settings(quantized, tmp_path):
    eight_bits = {name: t for name, t in quantized("gptq_8_bits").tensors.items() if DOWN in name}
    dynamic = {"-:.*lm_head": {}, r"+:.*\.down_proj": {"bits": 8, "group_size": -1}}
    config = quantized("gptq").config | {"dynamic": dynamic}
    checkpoint = opened(
        quantized("gptq").edited(tmp_path / "m", eight_bits, quantization_config=config)
    )
    for module, shape in MATRICES.items():
        expected, *_ = draw_matrix("gptq_8_bits" if module == DOWN else "gptq", module)
        assert torch.equal(checkpoint.read(f"{module}.weight", *shape), expected)


@pytest.mark.parametrize("stored", ["language_model.model.", "model.language_model."])
@pytest.mark.parametrize("target", ["language_model.model.", "model.language_model."])
def test_a_multimodal_checkpoints_names_find_their_schemes(quantized, tmp_path, stored, target):
    model = quantized("w4a16")
    renamed = {name.replace("model.", stored, 1): t for name, t in model.tensors.items()}
    config = model.config
    config["config_groups"]["group_0"]["targets"] = [f"re:{target}layers"]
    tensors = dict.fromkeys(model.tensors) | renamed
    assert_same_weights(model.edited(tmp_path / "m", tensors, quantization_config=config))


def test_a_quantized_head_overrules_tying(quantized, tmp_path):
    assert_same_output(quantized("mixed").edited(tmp_path / "model", tie_word_embeddings=True))


def test_the_revisions_cover_what_the_configuration_makes_of_the_bytes(quantized, tmp_path):
    def identities(name, **changes):
        model = quantized("gptq_v2")
        config = model.config | changes
        info = make_engine(model.edited(tmp_path / name, quantization_config=config)).info
        return info.identity, storage_key_origin(info, EngineSettings())

    original = identities("original")
    assert identities("calibration", damp_percent=0.5, sym=True) == original
    other_layout = identities("v1", checkpoint_format="gptq")
    assert all(ours != theirs for ours, theirs in zip(original, other_layout, strict=True))


def test_a_leftover_configuration_does_not_rename_unquantized_weights(tiny, tmp_path):
    source = QuantizedModel(tiny().folder, None)
    plain = opened(source.edited(tmp_path / "plain"))
    leftover = opened(
        source.edited(tmp_path / "leftover", quantization_config=PACKED["awq"].config)
    )
    assert (leftover.revision, leftover.files_revision) == (plain.revision, plain.files_revision)
    assert leftover.quantization is None


def test_only_quantized_weights_change_a_float32_checkpoints_dtype(tiny, quantized, tmp_path):
    source, config = QuantizedModel(tiny().folder, None), PACKED["awq"].config
    leftover = source.edited(tmp_path / "leftover", quantization_config=config)
    assert make_engine(leftover).info.dtype == "float32"
    assert make_engine(quantized("awq")).info.dtype == "bfloat16"


def filled(value):
    return lambda tensor: torch.full_like(tensor, value)


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        ("awq", "qzeros", None, "qzeros is missing"),
        ("awq", "qweight", None, "qweight is missing"),
        ("awq", "qweight", lambda t: t.T, r"qweight has the shape \(8, 160\), but .* \(160, 8\)"),
        ("awq", "scales", filled(torch.inf), "scales has a scale that is infinite"),
        ("gptq", "qweight", lambda t: t.view(torch.int16), "qweight is torch.int16, but"),
        ("gptq", "scales", lambda t: t[:2], "scales has the shape"),
        ("gptq_act_order", "g_idx", None, "g_idx is missing"),
        ("gptq_act_order", "g_idx", lambda t: t + 1, "g_idx names a group outside 0 to 4"),
        ("compressed_act_order", "weight_g_idx", None, "weight_g_idx is missing"),
        ("compressed_act_order", "weight_g_idx", filled(-1), "weight_g_idx names a group"),
        ("w4a16", "weight_shape", lambda t: t - 1, r"weight_shape is \[63, 159\]"),
        ("w4a16", "weight_scale", None, "weight_scale is missing"),
        ("w4a16", "weight_global_scale", torch.ones(1), "weight_global_scale belongs to"),
        ("w4a16", "weight_zero_point", torch.ones(64, 5).char(), "weight_zero_point is not zero"),
        (
            "w4a16",
            "weight_zero_point",
            torch.ones(64, 5).char() * 8,
            "weight_zero_point has a value",
        ),
        ("w4a16 asymmetric", "weight_zero_point", None, "weight_zero_point is missing"),
        ("w4a16 asymmetric", "weight_zero_point", torch.Tensor.char, "weight_zero_point has the"),
        ("w8a8", "weight", torch.Tensor.bfloat16, "weight is torch.bfloat16, but"),
        ("w8a8", "weight_scale", None, "weight is torch.int8: quantized weights need their scales"),
        ("fp8 method", "weight_scale_inv", None, "weight is torch.float8_e4m3fn: quantized"),
        ("fp8 method", "weight_scale_inv", torch.Tensor.byte, "weight_scale_inv is torch.uint8"),
        ("fp8 method", "weight_scale", torch.ones(4, 5), "weight_scale belongs to"),
        ("fp8 channel", "weight_scale", lambda t: t.T, "weight_scale has the shape"),
        ("fp8 channel", "weight", filled(torch.nan), "weight has a weight that is not a number"),
        ("fp8 channel", "weight", filled(-torch.nan), "weight has a weight that is not a number"),
    ],
)
def test_a_damaged_tensor_is_named(quantized, tmp_path, case, name, change, message):
    model, name = quantized(case), f"{DOWN}.{name}"
    tensor = change(model.tensors[name]) if callable(change) else change
    with pytest.raises(ConfigError, match=f"{DOWN}.{message}"):
        make_engine(model.edited(tmp_path / "model", {name: tensor}))


@pytest.mark.parametrize(
    ("case", "config", "message"),
    [
        ("awq", PACKED["gptq"].config, "qweight has the shape"),
        ("gptq", PACKED["awq"].config, "g_idx belongs to a quantization that is not supported"),
        ("gptq", PACKED["gptq"].config | {"bits": 8}, "qweight has the shape"),
        ("gptq", PACKED["gptq"].config | {"group_size": 32}, "qzeros has the shape"),
        ("w4a16", compressed_config(None), "no target in config.json matches it"),
        ("w8a8", compressed_config({"num_bits": 4}), "does not fit in 4 bits"),
        ("fp8 method", {"quant_method": "fp8"}, "weight_scale_inv has the shape"),
    ],
)
def test_a_configuration_of_other_weights_is_refused(quantized, tmp_path, case, config, message):
    with pytest.raises(ConfigError, match=message):
        make_engine(quantized(case).edited(tmp_path / "model", quantization_config=config))
