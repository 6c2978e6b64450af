"""Models to test with, and transformers as the oracle of their output."""

import functools
import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.files import fetch_weights, find_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEAR_TIE = 2e-3
VOCAB_SIZE = 259  # Every byte, and three special tokens.
EOS = 258
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_DEEPSEEK = {
    "num_key_value_heads": 6,
    "head_dim": 8,
    "q_lora_rank": 40,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "index_n_heads": 20,  # With few, tokens tie at a score of 0, and transformers takes any.
    "index_head_dim": 14,
    "index_topk": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
}

# Three window layers and a full one.
_GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": [
        "sliding_attention",
        "sliding_attention",
        "full_attention",
        "sliding_attention",
    ],
    "sliding_window": 21,
    "query_pre_attn_scalar": 10,
    "tie_word_embeddings": False,  # Tied, a random model would only repeat its last token.
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 50000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
# It ends in a Mamba layer, whose state a prefill must store although it needs no output.
_GRANITE = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "num_local_experts": 0,
    "shared_intermediate_size": 72,
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 12,
    "mamba_chunk_size": 32,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.8,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
_GRANITE_MOE = _LOCAL_EXPERTS | {"attention_multiplier": 0.2, "residual_multiplier": 0.6}
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": _GRANITE["layer_types"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 24,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [1, 1, 0],
        "mrope_interleaved": True,
    },
}
_GPT_OSS = _LOCAL_EXPERTS | {
    "intermediate_size": 64,
    "sliding_window": 21,
    "swiglu_limit": 2.0,  # Low enough for random activations to reach.
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 64,
    },
}
_GEMMA4_UNIFIED = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "sliding_window": 21,
    "global_head_dim": 32,
    "tie_word_embeddings": False,
    "final_logit_softcapping": 5.0,
}
# Like Gemma 4 E2B, with per-layer embeddings and layers that share KV.
_GEMMA4 = _GEMMA4_UNIFIED | {
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size_per_layer_input": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
# Like Gemma 4 26B-A4B, with experts and with keys that serve as values.
GEMMA4_MOE = {
    "family": "gemma4_text",
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 40,
}
_SHAPES = {
    "deepseek_v3": {key: value for key, value in _DEEPSEEK.items() if "index" not in key},
    "deepseek_v32": _DEEPSEEK,
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4_UNIFIED | {"attention_k_eq_v": True},
    "gpt_oss": _GPT_OSS,
    "granitemoe": _GRANITE_MOE,
    "granitemoehybrid": _GRANITE,
    "granitemoeshared": _GRANITE_MOE | {"shared_intermediate_size": 72},
    "mixtral": _LOCAL_EXPERTS,
    "qwen3_5_moe_text": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 48},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
}
# Models with routed experts, for `tiny(**EXPERT_MODELS[name])`.
EXPERT_MODELS = {
    "deepseek_v3": {"family": "deepseek_v3"},
    "gemma4_moe": GEMMA4_MOE,
    "gpt_oss": {"family": "gpt_oss"},
    "granite_moe": {"family": "granitemoehybrid", **_LOCAL_EXPERTS},
    "mixtral": {"family": "mixtral"},
    "qwen3_5_moe": {"family": "qwen3_5_moe_text"},
    "qwen3_moe": {"family": "qwen3_moe"},
}
# Those models, and the dense variants of their families.
CURRENT_MODELS = EXPERT_MODELS | {
    "gemma4": {"family": "gemma4_text"},
    "qwen3_5": {"family": "qwen3_5_text"},
}
# Models with auxiliary cache groups, for `tiny(**AUX_GROUP_MODELS[name])`.
AUX_GROUP_MODELS = {
    "gemma": {"family": "gemma3_text"},  # "full" and "window"
    "granite": {"family": "granitemoehybrid"},  # "full" and "recurrent"
    "mistral": {"family": "mistral", "sliding_window": 21},  # "window" alone
}

transformers.logging.disable_progress_bar()


def random_tokens(count, seed):
    return random.Random(f"{count} {seed}").choices(range(3, 256), k=count)


@dataclass(frozen=True)
class Model:
    folder: Path

    @functools.cached_property
    def oracle(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)

    def logits(self, prompt, output):
        """For each token of `output`, the logits that it should have been chosen from."""
        with torch.inference_mode():
            ids = torch.tensor([[*prompt, *output[:-1]]])
            return self.oracle(ids, logits_to_keep=len(output)).logits[0]

    def assert_greedy(self, prompt, output, length, logits=None):
        """Each token is transformers' choice after those before it, or nearly ties with that."""
        assert len(output) == length
        rows = self.logits(prompt, output) if logits is None else logits
        for index, (token, logits) in enumerate(zip(output, rows, strict=True)):
            best = int(logits.argmax())
            assert token == best or logits[best] - logits[token] < NEAR_TIE, (
                f"output {index} after {len(prompt)} prompt tokens is {token}, not {best}"
            )


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|pad|>", "<|start|>", "<|end|>"])
    return tokenizer


class TinyModels:
    """`tiny("qwen3", head_dim=32)` is a folder with random weights, made once."""

    def __init__(self, root):
        self._root = root
        self._made = {}

    def __call__(self, family="llama", *, seed=0, shard="1GB", **changes):
        key = json.dumps([family, seed, shard, changes], sort_keys=True)
        if key not in self._made:
            folder = self._root / f"{family}-{len(self._made)}"
            _save(folder, family, seed, shard, changes)
            self._made[key] = Model(folder)
        return self._made[key]


def tiny_config(family, changes):
    shape = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 96,
        "intermediate_size": 136,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "bos_token_id": 257,
        "eos_token_id": EOS,
    }
    return json.loads(json.dumps(shape | _SHAPES.get(family, {}) | changes))


def _save(folder, family, seed, shard, changes):
    config = transformers.AutoConfig.for_model(family, **tiny_config(family, changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    # With the usual small weights, unit norms and zero biases, wrong KV would change no token.
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(*spread_of(family, name), generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(0.0, 0.15, generator=generator)
        elif name.endswith("layer_scalar"):
            buffer.normal_(0.8, 0.1, generator=generator)
    model.save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)


def save_tokenizer(folder):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def spread_of(family, name):
    """A weight's mean and deviation."""
    if name.endswith("A_log"):  # Some heads forget within tokens, and some keep hundreds.
        return -3.5, 2.0
    if "conv1d" in name:
        return 0.0, 0.5
    if name.endswith("sinks"):
        return 2.0, 2.0
    if family.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
        return 0.6, 0.15  # Gemma 4 does not divide its scores by sqrt(head_dim).
    is_zero_centered = family.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name
    return float(("norm" in name and not is_zero_centered) or name.endswith("scale")), 0.15


def retrained(model, folder):
    """A copy of a tiny model, in which only three middle rows of the embedding differ."""
    tensors = load_file(model.folder / "model.safetensors", backend="pread")
    tensors["model.embed_tokens.weight"][128:131] += 1
    save_file(tensors, shutil.copytree(model.folder, folder) / "model.safetensors")
    return Model(folder)


def swap_tokens(model, one, other):
    """Rewrites the model's tokenizer.json, so that two tokens trade their ids."""
    definition = json.loads((path := model.folder / "tokenizer.json").read_text())
    vocab = definition["model"]["vocab"]
    vocab[one], vocab[other] = vocab[other], vocab[one]
    path.write_text(json.dumps(definition))


def real_model():
    try:
        folder = find_model(SMOLLM, None)
        fetch_weights(SMOLLM, folder)
    except ConfigError as error:
        pytest.skip(f"needs {SMOLLM}: run once with huggingface.co in reach ({error})")
    return Model(folder)
