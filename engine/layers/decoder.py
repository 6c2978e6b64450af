"""One decoder layer of any family: a mixer and then an MLP, each added to the residual."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.engine.layers.mixer import Mixer, StepCaches
from kvrelay.engine.layers.mlp import Mlp
from kvrelay.engine.parallel.communicator import Communicator
from kvrelay.engine.weights.loader import WeightLoader

_Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class LayerModules:
    """The loaded modules of one layer, as a family in `engine/models/` chooses them."""

    mixer_norm: _Transform
    mixer: Mixer
    mlp_norm: _Transform
    mlp: Mlp
    # Applied to the mixer's and the MLP's output before it joins the residual: a norm or a scale.
    after_mixer: _Transform | None = None
    after_mlp: _Transform | None = None


class DecoderLayer:
    """Runs a layer's modules, and sums their partial outputs over the tensor-parallel ranks.

    `PipelineStage` calls `store` and then `finish`. It skips `finish` in the model's last layer
    when no row needs logits.
    """

    def __init__(self, modules: LayerModules, communicator: Communicator, tp_rank: int) -> None:
        self._modules = modules
        self._all_reduce = communicator.sum
        self._adds_residual = tp_rank == 0  # The sum over the ranks must hold the residual once.

    def store(self, x: Tensor, caches: StepCaches) -> Tensor:
        """Compute and store the layer's KV or state. Return the `stored` argument of `finish`."""
        return self._modules.mixer.store(self._modules.mixer_norm(x), caches)

    def finish(self, x: Tensor, stored: Tensor, caches: StepCaches) -> Tensor:
        """Return the layer's output for the input `x`, which may be overwritten."""
        modules = self._modules
        x = self._add_branch(x, partial(modules.mixer.finish, stored, caches), modules.after_mixer)
        return self._add_branch(x, partial(modules.mlp, modules.mlp_norm(x)), modules.after_mlp)

    def _add_branch(
        self, x: Tensor, branch: Callable[[Tensor | None], Tensor], after: _Transform | None
    ) -> Tensor:
        if after is None:  # The branch's last matrix product adds the residual, saving a kernel.
            return self._all_reduce(branch(x if self._adds_residual else None))
        return after(self._all_reduce(branch(None))).add_(x)


class EmbeddingAndHead:
    """The embedding, the final norm and the output head, which all stay on a worker's first rank.

    They are kept together so that a model with tied embeddings holds that matrix only once.
    """

    def __init__(self, loader: WeightLoader, *, with_head: bool) -> None:
        config, checkpoint, kernels = loader.config, loader.checkpoint, loader.kernels

        def read_table(name: str) -> Tensor:
            return checkpoint.read(f"{name}.weight", config.vocab_size, config.hidden_size)

        declared = config.num_layers + config.num_mtp_layers
        if f"model.layers.{declared}.input_layernorm.weight" in checkpoint:
            raise ConfigError(
                f"the weights have more layers than the {declared} that config.json declares. "
                "Use the config.json that was saved with these weights."
            )
        embedding = kernels.linear(read_table("model.embed_tokens"), None)
        self._look_up, self._scales = embedding.rows, config.scales
        self._norm = loader.rms_norm("norm", config.hidden_size)
        self._head = None
        if with_head:
            # As in transformers, a distinct `lm_head` in the weights overrules the configuration.
            tied = config.tied_embeddings and (
                "lm_head.weight" not in checkpoint
                or torch.equal(read_table("lm_head"), read_table("model.embed_tokens"))
            )
            self._head = embedding if tied else kernels.linear(read_table("lm_head"), None)

    def embed(self, token_ids: Tensor) -> Tensor:
        return _scaled(self._look_up(token_ids), self._scales.embedding)

    def logits(self, hidden: Tensor) -> Tensor:
        if self._head is None:
            raise RuntimeError("logits were asked of a model that was loaded without its head")
        return _scaled(self._head(self._norm(hidden)), self._scales.logits)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.mul_(factor)
