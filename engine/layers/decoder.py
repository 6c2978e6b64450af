"""A decoder's layers, which the stages divide, and its two ends, which stay on the first rank."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.registry import GEMMA, GRANITE
from kvrelay.engine.kernels.base import Attention, AttentionInputs, Kernels
from kvrelay.engine.layers.latent_attention import LatentAttention
from kvrelay.engine.layers.mixer import AttentionMixer, MambaMixer, Mixer, StepCaches
from kvrelay.engine.layers.moe import MixtureOfExperts
from kvrelay.engine.parallel.communicator import Communicator
from kvrelay.engine.weights.loader import Mlp, WeightLoader

_Map = Callable[[Tensor], Tensor]


class DecoderLayer:
    def __init__(
        self, model: WeightLoader, number: int, index: int, communicator: Communicator
    ) -> None:
        """`index` is its place in this rank's pool of its group."""
        config, parts = model.config, model.at(f"layers.{number}")
        norm = partial(parts.norm, width=config.hidden_size)
        self._sum = communicator.sum
        self._adds_residual = model.shard.tp_rank == 0
        self._mixer_norm = norm("input_layernorm")
        self._mixer: Mixer
        if config.mamba and number in config.mamba.layers:
            self._mixer = MambaMixer(parts.at("mamba"), config.mamba, index)
        else:
            self._mixer = AttentionMixer(parts.at("self_attn"), number, index)
        self._mlp_norm = norm("post_attention_layernorm")
        # What each half's output passes through on its way to the residual.
        self._after_mixer: _Map | None = None
        self._after_mlp: _Map | None = None
        if config.family == GEMMA:
            self._after_mixer, self._mlp_norm = self._mlp_norm, norm("pre_feedforward_layernorm")
            self._after_mlp = norm("post_feedforward_layernorm")
        elif config.scales.branch != 1:
            self._after_mixer = self._after_mlp = partial(_scaled, factor=config.scales.branch)
        self._mlp: Mlp
        if config.experts and number in config.experts.layers:
            self._mlp = MixtureOfExperts(parts.at("mlp"), config.experts)
        elif config.family == GRANITE:
            self._mlp = parts.at("shared_mlp").fused_mlp(config.intermediate_size)
        else:
            self._mlp = parts.at("mlp").mlp(config.intermediate_size)

    def store(self, x: Tensor, caches: StepCaches) -> Tensor:
        """Computes and stores the layer's KV or state. Returns what `finish` needs."""
        return self._mixer.store(self._mixer_norm(x), caches)

    def finish(self, x: Tensor, stored: Tensor, caches: StepCaches) -> Tensor:
        x = self._add(x, partial(self._mixer.finish, stored, caches), self._after_mixer)
        return self._add(x, partial(self._mlp, self._mlp_norm(x)), self._after_mlp)

    def _add(
        self, x: Tensor, half: Callable[[Tensor | None], Tensor], after: _Map | None
    ) -> Tensor:
        if after is None:  # The last product can then add the residual itself.
            return self._sum(half(x if self._adds_residual else None))
        return after(self._sum(half(None))).add_(x)


class EmbeddingAndHead:
    """The embedding and the output head. Together, a tied model holds their weight once."""

    def __init__(self, model: WeightLoader, *, with_head: bool) -> None:
        config, checkpoint, kernels = model.config, model.checkpoint, model.kernels

        def table(name: str) -> Tensor:
            return checkpoint.read(f"{name}.weight", config.vocab_size, config.hidden_size)

        declared = config.num_layers + config.num_mtp_layers
        if f"model.layers.{declared}.input_layernorm.weight" in checkpoint:
            raise ConfigError(
                f"the weights have more layers than the {declared} that config.json declares. "
                "Use the config.json that was saved with these weights."
            )
        embedding = kernels.linear(table("model.embed_tokens"), None)
        self._rows, self._scales = embedding.rows, config.scales
        self._norm = model.norm("norm", config.hidden_size)
        self._head = None
        if with_head:
            # As in transformers, a head of its own in the weights overrules the configuration.
            tied = config.tied_embeddings and (
                "lm_head.weight" not in checkpoint
                or torch.equal(table("lm_head"), table("model.embed_tokens"))
            )
            self._head = embedding if tied else kernels.linear(table("lm_head"), None)

    def embed(self, token_ids: Tensor) -> Tensor:
        return _scaled(self._rows(token_ids), self._scales.embedding)

    def logits(self, hidden: Tensor) -> Tensor:
        if self._head is None:
            raise RuntimeError("logits were asked of a model that was loaded without its head")
        return _scaled(self._head(self._norm(hidden)), self._scales.logits)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.mul_(factor)


def attention_of(config: ModelConfig, kernels: Kernels) -> Callable[[AttentionInputs], Attention]:
    if config.latent:
        return partial(LatentAttention, config.latent, kernels.sparse)
    return kernels.attention
