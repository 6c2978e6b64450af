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
from safetensors.torch import load_file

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
_ARCHITECTURES = {
    "mistral": "llama",
    "gemma3_text": "gemma3",
    "granitemoehybrid": "granitehybrid",
}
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


def write_gguf(model, path, types="F32", *, metadata=None, tensors=None, max_tensors=0):
    """Convert `model`, whose matrices get the block `types` in turn.

    A matrix gets random weights if `gguf` cannot quantize to its type. `metadata` and `tensors`
    replace entries, and None removes one. With `max_tensors`, the file is split into parts.
    """
    config = transformers.AutoConfig.from_pretrained(model.folder)
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    if architecture == "granitehybrid" and "linear_attention" not in config.layer_types:
        architecture = "granite"
    keys = {f"{architecture}.{key}": value for key, value in _config_keys(config).items()}
    keys |= vocabulary_keys(model.folder, config.vocab_size) | (metadata or {})
    writer = gguf.GGUFWriter(
        path, keys.pop("general.architecture", architecture), split_max_tensors=max_tensors
    )
    _add_keys(writer, keys)
    turns = itertools.cycle([types] if isinstance(types, str) else types)
    converted = dict(_converted_tensors(model.folder, config, architecture)) | (tensors or {})
    for seed, (name, tensor) in enumerate(converted.items()):
        if tensor is None:
            continue
        is_matrix = tensor.ndim == 2 and not re.search("ssm_(conv1d|a|d|norm)", name)
        kind = gguf.GGMLQuantizationType[next(turns) if is_matrix else "F32"]
        if kind.name in _RANDOM_TYPES:
            data = random_blocks(kind.name, *tensor.shape, seed)
        else:
            data = gguf.quantize(tensor.float().contiguous().numpy(), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    first_part = writer.format_shard_names(path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return GgufFileModel(first_part)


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


def _config_keys(config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": config.head_dim,
        "rope.freq_base": float(rope["rope_theta"]),
        "vocab_size": config.vocab_size,
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
        keys["rope.scaling.factor"] = float(rope["factor"])
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
        keys["rope.scaling.yarn_beta_fast"] = rope.get("beta_fast")
    if config.model_type in ("mistral", "gemma3_text"):
        keys["attention.sliding_window"] = config.sliding_window
    if config.model_type == "gemma3_text":
        keys["rope.freq_base_swa"] = config.rope_parameters["sliding_attention"]["rope_theta"]
    if config.model_type == "granitemoehybrid":
        keys |= _granite_keys(config)
    return keys


def _granite_keys(config):
    return {
        "attention.scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": config.logits_scaling,
        "expert_count": 0,
        "expert_used_count": config.num_experts_per_tok,
        "expert_shared_feed_forward_length": config.shared_intermediate_size,
        "rope.scaling.finetuned": config.position_embedding_type == "rope",
        "attention.head_count_kv": [
            config.num_key_value_heads * (kind == "full_attention") for kind in config.layer_types
        ],
        "ssm.conv_kernel": config.mamba_d_conv,
        "ssm.state_size": config.mamba_d_state,
        "ssm.group_count": config.mamba_n_groups,
        "ssm.inner_size": config.mamba_expand * config.hidden_size,
        "ssm.time_step_rank": config.mamba_n_heads,
    }


def _converted_tensors(folder, config, architecture):
    """Names come from the `gguf` package's own table, so they do not depend on ours."""
    [number] = [n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    table = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    if config.rope_parameters.get("rope_type") == "llama3":
        scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        yield "rope_freqs.weight", config.rope_parameters["rope_theta"] ** -exponents / scaled
    for name, tensor in load_file(folder / "model.safetensors", backend="pread").items():
        if "shared_mlp" in name:
            kinds = ("gate", "up") if "input_linear" in name else ("down",)
            for kind, rows in zip(kinds, tensor.chunk(len(kinds)), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{kind}.weight", rows
            continue
        if re.search("[qk]_proj", name) and architecture in ("llama", "granite", "granitehybrid"):
            first, second = torch.arange(len(tensor)).view(-1, 2, config.head_dim // 2).unbind(1)
            tensor = tensor[torch.stack([first, second], -1).flatten()]
        elif name.endswith("norm.weight") and architecture == "gemma3":
            tensor = tensor + 1
        elif name.endswith(("A_log", ".D")):
            tensor = (-tensor.exp() if name.endswith("A_log") else tensor)[:, None]
        elif name.endswith("mamba.norm.weight"):
            tensor = tensor.view(config.mamba_n_groups, -1)
        elif "conv1d" in name:
            tensor = tensor.squeeze()
        name = name.replace("dt_bias", "dt_proj.bias")
        yield table.get_name(name, try_suffixes=(".weight", ".bias")), tensor
