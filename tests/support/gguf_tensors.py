"""The names and the layouts that llama.cpp's converter gives a checkpoint's tensors."""

import re

import gguf
import torch
import transformers
from safetensors.torch import load_file

from tests.support.gguf_keys import architecture_of

# The modules of a layer that the converter can fuse.
_FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_FUSES_EXPERTS = ("qwen35moe",)


def converted_tensors(folder, config, fused):
    """Most names come from the `gguf` package's own table, so they do not depend on ours."""
    architecture = architecture_of(config)
    listed = "glm-dsa" if architecture == "deepseek32" else architecture  # It has V3.2's names.
    [number] = [n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == listed]
    table = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    converted = dict(_rope_factors(config))
    for name, tensor in _stacked(load_file(folder / "model.safetensors", backend="pread")).items():
        for part, rows in _parts(name, _laid_out(name, tensor, config), config):
            is_named = part.startswith("blk.")
            converted[part if is_named else table.get_name(part, (".weight", ".bias"))] = rows
    assert None not in converted
    return _fuse(converted, config) if fused else converted


def _rope_factors(config):
    if config.rope_parameters.get("rope_type") == "llama3":
        scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        yield "rope_freqs.weight", config.rope_parameters["rope_theta"] ** -exponents / scaled
    if config.model_type == "gemma4_text":
        pairs = config.per_layer_config[config.num_hidden_layers - 1].head_dim // 2
        share = config.rope_parameters["full_attention"]["partial_rotary_factor"]
        yield "rope_freqs.weight", torch.where(torch.arange(pairs) < pairs * share, 1, 1e30)


def _stacked(tensors):
    """Replace the matrices "experts.0.NAME", "experts.1.NAME" and so on by one "experts.NAME"."""
    found, stacks = {}, {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            stacks.setdefault(match[1] + match[3], {})[int(match[2])] = tensor
        else:
            found[name] = tensor
    return found | {name: torch.stack([s[n] for n in sorted(s)]) for name, s in stacks.items()}


def _laid_out(name, tensor, config):
    architecture = architecture_of(config)
    if ".linear_attn." in name and ".norm." not in name:
        tensor = _tile_value_heads(tensor, -1 if ".out_proj." in name else 0, config)
    elif re.search("[qk]_proj", name) and architecture.startswith(("llama", "granite")):
        first, second = torch.arange(len(tensor)).view(-1, 2, config.head_dim // 2).unbind(1)
        return tensor[torch.stack([first, second], -1).flatten()]
    elif name.endswith("norm.weight") and architecture.startswith(("gemma3", "qwen35")):
        return tensor if ".linear_attn." in name else tensor + 1
    if name.endswith("A_log"):
        tensor = -tensor.exp()
    if name.endswith(("mamba.A_log", "mamba.D")):
        return tensor[:, None]
    if name.endswith("mamba.norm.weight"):
        return tensor.view(config.mamba_n_groups, -1)
    if architecture == "gpt-oss" and tensor.ndim == 3:
        return tensor.mT
    return tensor.squeeze() if "conv1d" in name or "shared_expert_gate" in name else tensor


def _tile_value_heads(tensor, dim, config):
    """Put each key head's first value head first. Values are last along `dim`, after any keys."""
    heads, size = config.linear_num_value_heads, tensor.shape[dim]
    count = heads if size == heads else heads * config.linear_value_head_dim
    values = torch.arange(size - count, size).view(config.linear_num_key_heads, -1, count // heads)
    order = torch.cat([torch.arange(size - count), values.transpose(0, 1).flatten()])
    return tensor.index_select(dim, order)


def _parts(name, tensor, config):
    """Split a tensor, and name each part either for the `gguf` package's table or for the file."""
    block = "blk." + "".join(name.split(".")[2:3])
    if match := re.search(r"(shared_mlp|block_sparse_moe)\.(input|output)_linear", name):  # Granite
        is_routed = match[1] == "block_sparse_moe"
        suffix = "_exps" if is_routed else "_shexp" if config.num_local_experts else ""
        kinds = ("gate", "up") if match[2] == "input" else ("down",)
        names = [f"{block}.ffn_{kind}{suffix}.weight" for kind in kinds]
        return zip(names, tensor.chunk(len(kinds), -2), strict=True)
    if name.endswith("kv_b_proj.weight"):
        heads = tensor.unflatten(0, (config.num_attention_heads, -1))
        keys, values = heads.split([config.qk_nope_head_dim, config.v_head_dim], 1)
        return (name.replace("kv_b", "k_b"), keys.mT), (name.replace("kv_b", "v_b"), values)
    for old, new in {
        r"(_proj|sinks|layer_scalar)$": r"\1.weight",
        r"_(proj|correction)_bias$": r"_\1.bias",
        r"dt_bias$": "dt_proj.bias",
        r".*router\.scale$": f"{block}.ffn_gate_inp.scale",
        r".*per_expert_scale$": f"{block}.ffn_down_exps.scale",
    }.items():
        name = re.sub(old, new, name)
    if "gate_up_proj" in name and config.model_type != "gemma4_text":
        is_alternating = config.model_type == "gpt_oss"
        gate, up = (tensor[:, ::2], tensor[:, 1::2]) if is_alternating else tensor.chunk(2, 1)
        return (name.replace("gate_up", "gate"), gate), (name.replace("gate_up", "up"), up)
    return [(name, tensor)]


def _fuse(tensors, config):
    for layer in range(config.num_hidden_layers):
        for whole, parts in _FUSED.items():
            is_stack = whole.endswith("_exps")
            if is_stack and architecture_of(config) not in _FUSES_EXPERTS:
                continue
            for suffix in ("weight", "bias"):
                names = [f"blk.{layer}.{part}.{suffix}" for part in parts]
                if all(name in tensors for name in names):
                    joined = torch.cat([tensors.pop(name) for name in names], int(is_stack))
                    tensors[f"blk.{layer}.{whole}.{suffix}"] = joined
    return tensors
