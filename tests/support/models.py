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
_SHAPES = {"deepseek_v32": _DEEPSEEK, "gemma3_text": _GEMMA, "granitemoehybrid": _GRANITE}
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
    return float("norm" in name and family != "gemma3_text"), 0.15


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
