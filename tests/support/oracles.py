"""Tiny models for a GPU host, whose transformers may be older than ours."""

import functools
import json
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file

from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.model.source import open_model
from kvrelay.engine import loading
from kvrelay.engine.step import RequestSpan
from tests.support.models import (
    AUX_GROUP_MODELS,
    CURRENT_MODELS,
    Model,
    save_tokenizer,
    spread_of,
    tiny_config,
)

FAMILIES = {
    "llama": {"family": "llama"},
    "qwen2": {"family": "qwen2"},
    "qwen3": {"family": "qwen3"},
    "deepseek": {"family": "deepseek_v32", "routed_scaling_factor": 2.5, "n_shared_experts": 1},
    **AUX_GROUP_MODELS,
    # As in the published checkpoints. transformers 5.17 norms several groups as if they were one.
    "granite": AUX_GROUP_MODELS["granite"] | {"mamba_n_groups": 1},
    **CURRENT_MODELS,
    "deepseek_v3": {"family": "deepseek_v3", "routed_scaling_factor": 2.5, "n_shared_experts": 1},
    "granite_moe": CURRENT_MODELS["granite_moe"] | {"mamba_n_groups": 1},
}


def model_with_oracle(tiny, folder, name):
    """Its oracle is transformers if that has the family, and otherwise our reference kernels."""
    if FAMILIES[name]["family"] in transformers.CONFIG_MAPPING:
        return tiny(**FAMILIES[name])
    return save_without_transformers(folder / name, **FAMILIES[name])


class ReferenceModel(Model):
    @functools.cached_property
    def oracle(self):
        return load_on_reference_kernels(self.folder)

    @torch.inference_mode()
    def logits(self, prompt, output):
        tokens, rank = [*prompt, *output[:-1]], self.oracle
        pages = list(range(len(tokens) // 16 + 1))
        aux_groups = {group.name: pages for group in rank.info.groups if group.lookback_pages}
        span = RequestSpan(
            "oracle", 0, len(tokens), pages, needs_prompt_logprobs=True, aux_groups=aux_groups
        )
        hidden = rank.stage.run([span], rank.embedding_and_head.embed(torch.tensor(tokens)))
        return rank.embedding_and_head.logits(hidden[-len(output) :])


def load_on_reference_kernels(folder):
    settings = EngineSettings(device="cpu", cpu_kernels="torch", max_total_tokens=4096, threads=1)
    return loading.load_rank(open_model(ModelSettings(str(folder))), settings)


class InventedCheckpoint:
    """Makes up each tensor that the model asks for. It has no optional tensor, such as a bias."""

    revision = files_revision = "invented"
    quantization = None

    def __init__(self, family):
        self._family, self._generator = family, torch.Generator().manual_seed(0)
        self.tensors = {}

    def __contains__(self, name):
        return False

    def read(self, name, *shape, part=(), as_float32=False):
        tensor = torch.empty(shape).normal_(
            *spread_of(self._family, name), generator=self._generator
        )
        return self.tensors.setdefault(name, tensor)[part].clone()

    def read_quantized(self, name, outputs, inputs):
        return None

    def close(self):
        """It has no files."""


def save_without_transformers(folder, family, **changes):
    folder.mkdir()
    config = tiny_config(family, changes) | {"model_type": family, "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder)
    checkpoint = InventedCheckpoint(family)
    save_file({}, folder / "model.safetensors")
    with mock.patch.object(loading, "open_checkpoint", return_value=checkpoint):
        load_on_reference_kernels(folder)
    save_file(checkpoint.tensors, folder / "model.safetensors")
    return ReferenceModel(folder)
