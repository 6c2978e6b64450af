"""Runs a draft model's steps for `speculation/draft_model.py`, on a worker's first rank."""

import math

import torch
from torch.nn.functional import pad

from kvrelay.common.model.config import ModelConfig
from kvrelay.engine.device.copies import upload_int32, wait_for_queued_work
from kvrelay.engine.layers.embedding import EmbeddingAndHead
from kvrelay.engine.runner.stage import PipelineStage
from kvrelay.engine.sampling.base import Sampler
from kvrelay.engine.sampling.params import SamplingState
from kvrelay.engine.step import Step


class TorchDraftRunner:
    """Embeds tokens, runs all layers of the draft model, and samples.

    Token ids, in and out, are those of the *target*, the served model, whose vocabulary may be
    padded to another size than the draft model's. `sampler` must be made for the target's size.
    """

    def __init__(
        self,
        config: ModelConfig,
        target_vocab_size: int,
        embedding_and_head: EmbeddingAndHead,
        stage: PipelineStage,
        sampler: Sampler,
    ) -> None:
        self._last_token = config.vocab_size - 1
        self._missing_tokens = target_vocab_size - config.vocab_size  # May be negative.
        self._lm_head_flops_per_row = 2 * config.hidden_size * config.vocab_size
        self._embedding_and_head = embedding_and_head
        self._stage = stage
        self._sampler = sampler

    @torch.inference_mode()
    def run(self, step: Step, token_ids: list[int], sampled: list[SamplingState]) -> list[int]:
        stage = self._stage
        # An id beyond the draft model's vocabulary is clamped, which at worst spoils a draft.
        known = upload_int32([min(token, self._last_token) for token in token_ids], stage.device)
        hidden = stage.launch(step, self._embedding_and_head.embed(known))
        lm_head_worst_case_s = stage.worst_case_s(len(sampled) * self._lm_head_flops_per_row)
        stage.watchdog.heartbeat(lm_head_worst_case_s + stage.queued_work_worst_case_s())
        if not sampled:
            # Without this wait, the queued prefill would be timed as part of the next draft.
            wait_for_queued_work(stage.device)
            return []
        logits = self._embedding_and_head.logits(hidden)
        if self._missing_tokens:  # A negative padding cuts columns off.
            logits = pad(logits, (0, self._missing_tokens), value=-math.inf).contiguous()
        tokens = self._sampler.sample(logits, sampled)
        wait_for_queued_work(stage.device)
        return tokens.read()[0]
