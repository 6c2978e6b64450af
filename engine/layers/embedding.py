"""The two ends of a model: the token embedding, and the output head that makes logits."""

import torch
from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig
from kvrelay.engine.layers.per_layer_embedding import PerLayerEmbedding
from kvrelay.engine.quantization.matrix import Matrix, equal_matrices
from kvrelay.engine.weights.base import Checkpoint
from kvrelay.engine.weights.loader import WeightLoader


class EmbeddingAndHead:
    """The embedding, the final norm and the output head, which all stay on a worker's first rank.

    They are kept together so that a model with tied embeddings holds the shared matrix only once.
    """

    def __init__(self, loader: WeightLoader, *, with_head: bool) -> None:
        """Without `with_head`, a head that would take memory of its own is left to `load_head`."""
        config, checkpoint, method = loader.config, loader.checkpoint, loader.linear_method

        check_num_layers(config, checkpoint)
        embedding = method.vocabulary_linear(read_table(config, checkpoint, "model.embed_tokens"))
        self._look_up, self._scales = embedding.rows, config.scales
        self._norm = loader.rms_norm("norm", config.hidden_size)
        self._per_layer = PerLayerEmbedding(loader) if config.per_layer_input_size else None
        self._config, self._method, self._kernels = config, method, loader.kernels
        self._suppressed = torch.tensor(config.suppressed_tokens, dtype=torch.int64)
        self._head = embedding if has_tied_head(config, checkpoint) else None
        if with_head and not self.has_head:
            self.load_head(checkpoint)

    @property
    def has_head(self) -> bool:
        return self._head is not None

    def load_head(self, checkpoint: Checkpoint) -> None:
        self._head = self._method.vocabulary_linear(read_table(self._config, checkpoint, "lm_head"))

    def embed(self, token_ids: Tensor) -> Tensor:
        """Return the first stage's input: the hidden states, and then any per-layer inputs."""
        hidden = _scaled(self._look_up(token_ids), self._scales.embedding)
        if self._per_layer is None:
            return hidden
        return torch.cat([hidden, self._per_layer(token_ids, hidden)], 1)

    def logits(self, hidden: Tensor) -> Tensor:
        if self._head is None:
            raise RuntimeError("logits were asked of a model that was loaded without its head")
        logits = _scaled(self._head(self._norm(hidden)), self._scales.logits)
        if cap := self._scales.logit_cap:
            logits = self._capped(logits, cap)
        if self._config.suppressed_tokens:
            self._suppressed = self._suppressed.to(logits.device)  # Only the first call copies.
            logits.index_fill_(1, self._suppressed, -torch.inf)
        return logits

    def _capped(self, logits: Tensor, cap: float) -> Tensor:
        # tanh(x) = 2 * sigmoid(2x) - 1. Unlike torch's tanh, the kernel ignores a row's batch.
        gates = logits.float() * (2 / cap)
        capped = self._kernels.sigmoid_mul(torch.full_like(gates, 2 * cap), gates).sub_(cap)
        return capped.to(logits.dtype)


def read_table(config: ModelConfig, checkpoint: Checkpoint, name: str) -> Matrix:
    """Read the embedding or the output head, either of which has a row for each token."""
    located = f"{name}.weight", config.vocab_size, config.hidden_size
    return checkpoint.read_quantized(*located) or checkpoint.read(*located)


def has_tied_head(config: ModelConfig, checkpoint: Checkpoint) -> bool:
    """As in transformers, a distinct `lm_head` in the weights overrules the configuration."""
    tables = (read_table(config, checkpoint, name) for name in ("lm_head", "model.embed_tokens"))
    return config.tied_embeddings and (
        "lm_head.weight" not in checkpoint or equal_matrices(*tables)
    )


def check_num_layers(config: ModelConfig, checkpoint: Checkpoint) -> None:
    declared = config.num_layers + config.num_mtp_layers
    if f"model.layers.{declared}.input_layernorm.weight" in checkpoint:
        raise ConfigError(
            f"the weights have more layers than the {declared} that config.json declares. "
            "Use the config.json that was saved with these weights."
        )


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.mul_(factor)
