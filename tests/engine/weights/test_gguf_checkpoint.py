"""Models in GGUF files, against transformers."""

import os
import shutil

import gguf
import pytest
import torch

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.gguf.header import read_header
from kvrelay.common.model.source import open_model
from kvrelay.engine.weights.open import open_checkpoint
from tests.support.engines import generate, logits_of, make_engine
from tests.support.gguf_files import WIDE, tiny_gguf, write_gguf
from tests.support.models import Model, random_tokens

PROMPT = random_tokens(70, "gguf")
MIXED = ["Q4_K", "Q6_K", "Q8_0", "F16", "Q5_0", "Q5_K", "Q4_0", "Q4_1"]
EMBEDDING = "model.embed_tokens.weight"


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **parameters}}


# A GGUF file cannot give Gemma another scale of queries, or irregular windows.
GEMMA = {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 32}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 64}
GRANITE = {"num_hidden_layers": 4, "shared_intermediate_size": 96, "mamba_n_groups": 1}
# transformers cannot load these from a GGUF file, or leaves out a part of their configuration.
VARIANTS = {
    "llama 3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED)),
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 21}),
    "yarn": ("qwen2", rope("yarn", beta_fast=8.0, **SCALED)),
    "tied": ("qwen3", {"tie_word_embeddings": True, "head_dim": 64}),
    "gemma": ("gemma3_text", GEMMA),
    "granite hybrid": ("granitemoehybrid", GRANITE),
    "granite": (
        "granitemoehybrid",
        GRANITE | {"layer_types": ["full_attention"] * 4, "position_embedding_type": "rope"},
    ),
}


def assert_greedy(model, **settings):
    [output] = generate(make_engine(model, dtype="float32", **settings), [PROMPT], 12)
    model.assert_greedy(PROMPT, output, 12)


def opened(path):
    return open_checkpoint(open_model(ModelSettings(str(path))), torch.float32, torch.device("cpu"))


@pytest.mark.parametrize(
    "types",
    ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "Q3_K", "IQ4_XS", "F16", "BF16", MIXED],
    ids=lambda types: types if isinstance(types, str) else "mixed",
)
def test_each_block_type_gives_transformers_tokens_for_the_same_file(tiny, tmp_path, types):
    assert_greedy(tiny_gguf(tiny, tmp_path / "model.gguf", types))


@pytest.mark.parametrize(
    ("family", "changes"),
    [  # transformers assumes these sizes for a head, and does not read Gemma's RoPE scaling.
        ("qwen2", {}),
        ("qwen3", {"head_dim": 128, "num_attention_heads": 2}),
        ("gemma3_text", GEMMA | {"head_dim": 256, "rope_parameters": None}),
    ],
)
def test_each_family_gives_transformers_tokens_for_the_same_file(tiny, tmp_path, family, changes):
    assert_greedy(tiny_gguf(tiny, tmp_path / "model.gguf", MIXED, family, **changes))


def test_tensor_parallel_ranks_divide_a_gguf_file(tiny, tmp_path):
    assert_greedy(tiny_gguf(tiny, tmp_path / "model.gguf", MIXED), tp_size=2)


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_gives_the_logits_of_its_original_with_rounded_weights(tiny, tmp_path, name):
    family, changes = VARIANTS[name]
    original = tiny(family, **WIDE | changes)
    engine = make_engine(write_gguf(original, tmp_path / "model.gguf", "Q8_0"), dtype="float32")
    [output], [rows] = logits_of(engine, [PROMPT], 6)
    rounded, kind = Model(original.folder), gguf.GGMLQuantizationType.Q8_0
    for weight in (each.data for each in rounded.oracle.parameters() if each.ndim == 2):
        weight[:] = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    torch.testing.assert_close(torch.stack(rows), rounded.logits(PROMPT, output), atol=2e-3, rtol=0)


def test_the_largest_gemma_scales_its_queries_by_its_hidden_size(tiny, tmp_path):
    changes = {"num_hidden_layers": 62, "layer_types": None, "hidden_size": 24}
    original = tiny("gemma3_text", intermediate_size=8, query_pre_attn_scalar=24 // 6, **changes)
    paths = original.folder, write_gguf(original, tmp_path / "model.gguf").folder
    expected, found = (open_model(ModelSettings(str(path))).config for path in paths)
    assert found == expected


def test_granites_gate_and_up_matrices_may_have_different_types(tiny, tmp_path):
    original = tiny("granitemoehybrid", **WIDE | GRANITE)
    name = "model.layers.0.shared_mlp.input_linear.weight"
    checkpoint = opened(write_gguf(original, tmp_path / "model.gguf", ["Q8_0", "F16"]).folder)
    assert checkpoint.read_quantized(name, 192, 256) is None
    expected = original.oracle.state_dict()[name]
    torch.testing.assert_close(checkpoint.read(name, 192, 256), expected, atol=5e-3, rtol=0)
    checkpoint.close()


@pytest.mark.parametrize(("type_name", "has_kernel"), [("Q4_K", True), ("Q3_K", False)])
def test_a_matrix_keeps_the_files_bytes(tiny, tmp_path, type_name, has_kernel):
    path = tiny_gguf(tiny, tmp_path / "model.gguf", type_name).folder
    [stored] = [t for t in gguf.GGUFReader(path).tensors if t.name == "blk.1.ffn_down.weight"]
    checkpoint = opened(path)
    matrix = checkpoint.read_quantized("model.layers.1.mlp.down_proj.weight", 256, 512)
    checkpoint.close()
    rows = matrix.take_rows(range(8, 24))
    assert (rows.format_name, rows.shape) == (type_name, (16, 512))
    assert (
        rows.dequantize().numpy() == gguf.dequantize(stored.data, stored.tensor_type)[8:24]
    ).all()
    assert (rows.blocks() is not None) == has_kernel
    if has_kernel:
        assert rows.blocks().shape == (16, 512)
        assert rows.blocks().data.numpy().tobytes() == stored.data[8:24].tobytes()
        assert rows.blocks().data.data_ptr() == matrix.blocks().data[8].data_ptr()


def overwrite(path, tensor, data, offset=0):
    with path.open("r+b") as file:
        file.seek(read_header(path)[0].tensors[tensor].start + offset)
        file.write(data)


def test_the_revision_follows_every_byte_and_type_but_not_the_split(tiny, tmp_path):
    def revisions(path):
        (checkpoint := opened(path)).close()
        return checkpoint.revision, checkpoint.files_revision

    whole = revisions(path := write_gguf(tiny(), tmp_path / "a.gguf", "F16").folder)
    assert revisions(shutil.copy(path, tmp_path / "copy.gguf")) == whole
    split = revisions(write_gguf(tiny(), tmp_path / "b.gguf", "F16", max_tensors=7).folder)
    assert (split[0] == whole[0], split[1] == whole[1]) == (True, False)

    data = bytearray(path.read_bytes())
    data[data.index(b"token_embd.weight") + 37] = gguf.GGMLQuantizationType.BF16
    (retyped := tmp_path / "retyped.gguf").write_bytes(data)
    overwrite(path, "token_embd.weight", b"\x01\x02", 20_000)
    assert len({*whole, *revisions(path), *revisions(retyped)}) == 6


def test_a_split_model_gives_the_whole_files_tokens(tiny, tmp_path):
    split = write_gguf(tiny(), tmp_path / "model.gguf", max_tensors=7)
    tiny().assert_greedy(PROMPT, generate(make_engine(split), [PROMPT], 8)[0], 8)


@pytest.mark.parametrize(
    ("types", "tensor", "data", "cause"),
    [
        ("Q4_K", "blk.1.attn_q.weight", b"\xff" * 4, "has values that are not finite"),
        ("Q6_K", "blk.1.attn_q.weight", b"\xff" * 210, "has values that are not finite"),
        ("F16", "blk.1.attn_q.weight", b"\x00\x7c", "has values that are not finite"),
        ("Q8_0", "blk.1.ffn_norm.weight", bytes(1024), "is all zeros"),
    ],
    ids=["Q4_K", "Q6_K", "F16", "zeros"],
)
def test_impossible_weights_are_called_corrupt(tiny, tmp_path, types, tensor, data, cause):
    model = tiny_gguf(tiny, tmp_path / "model.gguf", types)
    overwrite(model.folder, tensor, data)
    with pytest.raises(ConfigError, match=f"model.gguf is corrupt: {tensor} {cause}"):
        make_engine(model)


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (None, r"lack the tensor for model\.layers\.1\.mlp\.up_proj\.weight"),
        (torch.ones(96, 136), r"has the shape \(96, 136\), but the metadata implies \(136, 96\)"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tiny, tmp_path, tensor, cause):
    model = write_gguf(tiny(), tmp_path / "model.gguf", tensors={"blk.1.ffn_up.weight": tensor})
    with pytest.raises(ConfigError, match=cause):
        make_engine(model)


def test_a_file_whose_header_changed_after_it_was_opened_is_refused(tiny, tmp_path):
    source = open_model(ModelSettings(str(write_gguf(tiny(), tmp_path / "model.gguf").folder)))
    write_gguf(tiny(), source.path, metadata={"llama.rope.freq_base": 5.0})
    with pytest.raises(ConfigError, match="changed while it was being loaded"):
        open_checkpoint(source, torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("change", ["overwrite", "truncate"])
def test_a_file_that_is_written_during_loading_is_refused(tiny, tmp_path, change):
    checkpoint = opened(path := write_gguf(tiny(), tmp_path / "model.gguf").folder)
    if change == "overwrite":
        write_gguf(tiny(seed=1), path)
    else:
        os.truncate(path, 9000)
    os.utime(path, (0, 0))
    with pytest.raises(ConfigError, match="changed while it was being loaded"):
        checkpoint.read(EMBEDDING, 259, 96)
    with pytest.raises(ConfigError, match="changed while it was being loaded"):
        checkpoint.close()


def test_a_file_that_is_replaced_during_loading_is_read_to_its_end(tiny, tmp_path):
    checkpoint = opened(path := write_gguf(tiny(), tmp_path / "model.gguf").folder)
    write_gguf(tiny(seed=1), tmp_path / "new.gguf").folder.replace(path)
    assert torch.equal(checkpoint.read(EMBEDDING, 259, 96), tiny().oracle.state_dict()[EMBEDDING])
    checkpoint.close()


def test_a_part_that_is_replaced_during_loading_is_refused(tiny, tmp_path):
    checkpoint = opened(path := write_gguf(tiny(), tmp_path / "model.gguf", max_tensors=7).folder)
    write_gguf(tiny(seed=1), tmp_path / "new.gguf", max_tensors=7).folder.replace(path)
    with pytest.raises(ConfigError, match="changed while it was being loaded"):
        checkpoint.close()
