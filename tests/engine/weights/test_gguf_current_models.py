"""Mixtures of experts, Qwen3.5 and Gemma 4 in GGUF files, against transformers."""

import json
from collections import Counter

import pytest
import torch

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.gguf.header import read_header
from kvrelay.engine.kernels.cpu.experts import CpuExperts
from kvrelay.engine.kernels.cpu.quantized import PaddedLinear, QuantizedLinear
from kvrelay.engine.weights.gguf_part import OpenPart
from tests.support.engines import check_logits, logits_of, make_engine
from tests.support.gguf_files import WIDE, dequantized_tensors, write_gguf
from tests.support.marks import quick_only_for, slow
from tests.support.models import CURRENT_MODELS, random_tokens
from tests.support.needs import need_compiler

PROMPT = random_tokens(50, "gguf")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
MODELS = CURRENT_MODELS | {
    "gpt_oss": {"family": "gpt_oss", "swiglu_limit": 7.0},  # A file cannot give another limit.
    "granite_3_moe": {"family": "granitemoe"},
    "granite_shared": {"family": "granitemoeshared"},
    "deepseek_v32": {
        "family": "deepseek_v32",
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    },
}


@pytest.fixture
def converted(tiny, tmp_path):
    """Return one of `MODELS` as a GGUF file."""
    return lambda name, **how: write_gguf(tiny(**MODELS[name]), tmp_path / "model.gguf", **how)


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_gives_the_logits_of_its_original(tiny, converted, name):
    check_logits(make_engine(converted(name)), tiny(**MODELS[name]), [PROMPT], 3)


@pytest.mark.parametrize(
    "name", quick_only_for(["qwen3_5_moe"], ["qwen3_5_moe", "gemma4_moe", "gpt_oss", "mixtral"])
)
def test_ranks_divide_a_file_with_fused_tensors(tiny, converted, name):
    engine = make_engine(converted(name, fused=True), tp_size=2)
    check_logits(engine, tiny(**MODELS[name]), [PROMPT], 3)


@pytest.mark.parametrize("name", quick_only_for(["qwen3_moe"], ["qwen3_moe", "gemma4_moe"]))
def test_ranks_read_only_their_own_experts(tiny, converted, monkeypatch, name):
    reads, read = [], OpenPart.read

    def counted(part, tensor, index=0):
        reads.append((tensor, len(data := read(part, tensor, index))))
        return data

    monkeypatch.setattr(OpenPart, "read", counted)
    engine = make_engine(model := converted(name), tp_size=2, ep_size=2, pp_size=2)
    check_logits(engine, tiny(**MODELS[name]), [PROMPT], 3)
    stacks = {n: t for n, t in read_header(model.folder)[0].tensors.items() if len(t.shape) == 3}
    once = {(n, stack.num_bytes // stack.shape[0]): stack.shape[0] for n, stack in stacks.items()}
    assert Counter(each for each in reads if each[0] in stacks) == once != {}


# Every token takes every expert, so that rounding cannot change which experts are chosen.
ALL_EXPERTS = WIDE | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
QUANTIZED = {
    "qwen3_moe": (ALL_EXPERTS, ["Q4_K", "Q6_K"]),
    "qwen3_5_moe": (
        ALL_EXPERTS
        | {"layer_types": ["linear_attention", "full_attention"], "linear_value_head_dim": 64}
        | {"shared_expert_intermediate_size": 256, "head_dim": 32}
        | {"rope_parameters": {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}},
        ["Q4_K", "Q5_K", "Q8_0"],
    ),
    "gpt_oss": ({"num_local_experts": 2}, "MXFP4"),
}


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("gpt_oss", {}),
        ("qwen3_moe", {}),
        slow("gpt_oss", {"tp_size": 2}),
        slow("qwen3_moe", {"tp_size": 2}),
        slow("qwen3_5_moe", {"tp_size": 2, "ep_size": 2}),
    ],
    ids=str,
)
def test_quantized_experts_stay_quantized_and_follow_their_decoded_weights(
    tiny, tmp_path, monkeypatch, name, ranks
):
    need_compiler()
    changes, types = QUANTIZED[name]
    original = tiny(**MODELS[name] | changes)
    quantized = write_gguf(original, tmp_path / "quantized.gguf", types)
    decoded = dequantized_tensors(quantized.folder)
    decoded = write_gguf(original, tmp_path / "decoded.gguf", tensors=decoded)
    kinds, create = set(), CpuExperts.__init__

    def noted(experts, kernels, routing, gate_ups, downs):
        kinds.update(map(type, [*gate_ups, *downs]))
        create(experts, kernels, routing, gate_ups, downs)

    def first_logits(model, **settings):
        prompts = [PROMPT[:length] for length in (1, 2, 5, 50)]
        return torch.stack(
            [row for [row] in logits_of(make_engine(model, **settings), prompts, 1)[1]]
        )

    expected = first_logits(decoded)
    torch.testing.assert_close(
        first_logits(quantized, dtype="float32"), expected, atol=5e-4, rtol=0
    )
    monkeypatch.setattr(CpuExperts, "__init__", noted)
    assert (first_logits(quantized, **ranks) - expected).abs().median() < 0.05 * expected.std()
    assert kinds - {PaddedLinear} == {QuantizedLinear}  # Padding widens a slice to whole blocks.


def test_layers_for_multi_token_prediction_are_left_out(tiny, converted):
    recurrent = [True, False, True, True, False]
    keys = {"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": recurrent}
    model = converted(
        "qwen3_5",
        metadata={f"qwen35.{key}": value for key, value in keys.items()},
        tensors={f"blk.4.{name}.weight": torch.ones(2, 96) for name in ("attn_qkv", "nextn.enorm")},
    )
    check_logits(make_engine(model), tiny(**MODELS["qwen3_5"]), [PROMPT], 3)


def test_an_older_deepseek_file_has_its_latent_expansion_whole(tiny, converted):
    original, tensors = tiny(**MODELS["deepseek_v3"]), {}
    for n, layer in enumerate(original.oracle.model.layers):
        tensors[f"blk.{n}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.data
        tensors |= dict.fromkeys((f"blk.{n}.attn_k_b.weight", f"blk.{n}.attn_v_b.weight"))
    config = json.loads((original.folder / "config.json").read_text())
    keys = {
        "head_count_kv": config["num_attention_heads"],
        "key_length": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "value_length": config["v_head_dim"],
        **dict.fromkeys(("key_length_mla", "value_length_mla")),
    }
    metadata = {f"deepseek2.attention.{key}": value for key, value in keys.items()}
    model = converted("deepseek_v3", metadata=metadata, tensors=tensors)
    check_logits(make_engine(model), original, [PROMPT], 3)


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "cause"),
    [
        ("deepseek_v3", {"deepseek2.expert_gating_func": 1}, {}, "DeepSeek-V2 is not"),
        ("gemma4", {}, {"rope_freqs.weight": None}, "Gemma 4's proportional RoPE"),
        ("gemma4", {"gemma4.feed_forward_length": [8, 16] * 3}, {}, "MLP widths"),
        ("gemma4", {"gemma4.attention.head_count_kv": [2]}, {}, "lists 1 layers, not 6"),
        ("mixtral", {}, {"blk.0.ffn_gate.0.weight": (40, 96)}, "each expert.*Convert the model"),
        ("mixtral", {}, {"blk.0.ffn_up_exps.weight": (5, 40, 96)}, r"implies \(6, 40, 96\)"),
        ("mixtral", {}, {"blk.0.ffn_up_exps.scale": (6,)}, "exps.scale' is not supported"),
        ("qwen3_moe", {}, {"blk.1.ffn_up.weight": (136, 96)}, "ffn_up.weight' is not supported"),
        ("qwen3_moe", {}, {"blk.0.attn_qkv.weight": (150, 96)}, "implies 160 rows"),
        ("qwen3_moe", {}, {"blk.0.attn_qkv.weight": (160, 96)}, "both alone and as a part"),
        ("qwen3_5", {"qwen35.nextn_predict_layers": 4}, {}, "only layers for multi-token"),
        ("qwen3_5", {"prism.hadamard.version": 1}, {}, "Hadamard"),
    ],
)
def test_what_cannot_be_run_exactly_is_refused(converted, name, metadata, tensors, cause):
    tensors = {key: shape and torch.ones(shape) for key, shape in tensors.items()}
    with pytest.raises(ConfigError, match=rf"model\.gguf: .*{cause}"):
        make_engine(converted(name, metadata=metadata, tensors=tensors))


def test_an_mxfp4_scale_that_is_no_number_is_called_corrupt(converted):
    model = converted("gpt_oss", types="MXFP4")
    stack = read_header(model.folder)[0].tensors["blk.1.ffn_up_exps.weight"]
    with model.folder.open("r+b") as file:
        file.seek(stack.start + stack.num_bytes - 17)  # The last expert's last block.
        file.write(b"\xff")
    with pytest.raises(ConfigError, match=r"corrupt: blk\.1\.ffn_up_exps\.weight has values"):
        make_engine(model)
