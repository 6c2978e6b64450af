"""Writes tiny GGUF files, laid out as llama.cpp's converter lays them out.

    model = tiny_gguf(tiny, tmp_path / "m.gguf", "Q4_K")  # Or ["Q4_K", "Q6_K"], taken in turn.
    make_engine(model, dtype="float32")                   # `model.oracle` reads the same file.

`random_blocks` makes the bytes of one matrix, for tests of kernels.
"""

import functools
import itertools
import json
import re
from dataclasses import dataclass

import gguf
import numpy as np
import torch
import transformers

from tests.support.gguf_keys import architecture_of, config_keys
from tests.support.gguf_tensors import converted_tensors
from tests.support.models import Model

# Every row is a whole number of 256-weight blocks, as the K types need.
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_hidden_layers": 2,
}
# The tensors of two or more dimensions that llama.cpp never quantizes.
_ALWAYS_F32 = re.compile(r"ssm_(conv1d|a\b|d|norm)|ffn_gate_inp|\.bias")
# `gguf` cannot quantize to these types. For each: the bytes of a block that hold its float16 scale,
# and, if it has a second scale for its minimums, the ratio that centers random weights on 0.
_RANDOM_TYPES = {
    "Q2_K": (80, 1.5),
    "Q3_K": (108, None),
    "Q4_K": (0, 7.5),
    "Q5_K": (0, 15.5),
    "Q6_K": (208, None),
    "IQ4_NL": (0, None),
    "IQ4_XS": (0, None),
}


def random_blocks(type_name, outputs, inputs, seed=0, deviation=0.15):
    """The bytes of a random matrix, as uint8 [outputs][bytes of a row]."""
    kind, rng = gguf.GGMLQuantizationType[type_name], np.random.default_rng(seed)
    if type_name not in _RANDOM_TYPES:
        weights = rng.normal(0, deviation, (outputs, inputs)).astype(np.float32)
        return gguf.quantize(weights, kind).view(np.uint8)
    block_inputs, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (outputs, inputs // block_inputs, block_bytes), np.uint8)
    at, minimum_ratio = _RANDOM_TYPES[type_name]
    scales = rng.uniform(0.5, 1.5, (*blocks.shape[:2], 1))
    scales = np.concatenate([scales, scales * minimum_ratio], -1) if minimum_ratio else scales

    def with_scales(factor):
        stored = (scales * factor).astype(np.float16).view(np.uint8)
        blocks[..., at : at + stored.shape[-1]] = stored
        return blocks.reshape(outputs, -1)

    return with_scales(deviation / gguf.dequantize(with_scales(1), kind).std())


@dataclass(frozen=True)
class GgufFileModel(Model):
    """A `Model` whose `folder` is a GGUF file, and whose oracle is transformers on that file."""

    @functools.cached_property
    def oracle(self):
        return transformers.AutoModelForCausalLM.from_pretrained(
            self.folder.parent, gguf_file=self.folder.name, dtype=torch.float32
        )


def tiny_gguf(tiny, path, types, family="llama", **changes):
    """Write a tiny model with rows wide enough for any block type. `changes` go to its config."""
    return write_gguf(tiny(family, **WIDE | changes), path, types)


def write_gguf(
    model, path, types="F32", *, metadata=None, tensors=None, max_tensors=0, fused=False
):
    """Convert `model`, whose matrices get the block `types` in turn.

    A matrix gets random weights if `gguf` cannot quantize to its type. `metadata` and `tensors`
    replace entries, and None removes one. With `max_tensors`, the file is split into parts.
    With `fused`, the matrices that the converter can fuse are fused.
    """
    config = transformers.AutoConfig.from_pretrained(model.folder)
    architecture = architecture_of(config)
    keys = {f"{architecture}.{key}": value for key, value in config_keys(config).items()}
    keys |= vocabulary_keys(model.folder, config.vocab_size) | (metadata or {})
    writer = gguf.GGUFWriter(
        path, keys.pop("general.architecture", architecture), split_max_tensors=max_tensors
    )
    _add_keys(writer, keys)
    turns = itertools.cycle([types] if isinstance(types, str) else types)
    converted = converted_tensors(model.folder, config, fused) | (tensors or {})
    for seed, (name, tensor) in enumerate(converted.items()):
        if tensor is None:
            continue
        is_matrix = tensor.ndim > 1 and not _ALWAYS_F32.search(name)
        kind = gguf.GGMLQuantizationType[next(turns) if is_matrix else "F32"]
        if kind.name in _RANDOM_TYPES:
            data = random_blocks(kind.name, *tensor.flatten(0, -2).shape, seed)
            data = data.reshape(*tensor.shape[:-1], -1)
        else:
            data = gguf.quantize(tensor.float().contiguous().numpy(), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    first_part = writer.format_shard_names(path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return GgufFileModel(first_part)


def dequantized_tensors(path):
    """A file's tensors as the `gguf` package decodes them, to pass to `write_gguf`."""
    return {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(path).tensors
    }


def vocabulary_keys(folder, vocab_size):
    """The metadata for the byte-level BPE tokenizer in `folder`."""
    definition = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    entries = {at: (token, 1) for token, at in definition["model"]["vocab"].items()}
    for added in definition["added_tokens"]:
        entries[added["id"]] = added["content"], 3 if added["special"] else 4
    tokens, types = zip(*(entries.get(n, (f"[PAD{n}]", 5)) for n in range(vocab_size)), strict=True)
    merges = [m if isinstance(m, str) else " ".join(m) for m in definition["model"]["merges"]]
    has_digits_step = "Digits" in json.dumps(definition["pre_tokenizer"])
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm" if has_digits_step else "gpt-2",
        "tokenizer.ggml.tokens": list(tokens),
        "tokenizer.ggml.token_type": list(types),
        "tokenizer.ggml.merges": merges or None,
        "tokenizer.ggml.eos_token_id": tokens.index(settings["eos_token"]),
        "tokenizer.chat_template": settings["chat_template"],
    }


def _add_keys(writer, keys):
    for key, value in keys.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
