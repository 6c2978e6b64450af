"""Adapts an engine to its worker's role, and loads what only decoding needs on first use.

A worker that starts as a prefill worker has no output head (unless the head is the embedding), no
draft model, and a sampler for one request. These *decode parts* are loaded when the worker first
switches to decode, and are then kept in either role.
"""

import contextlib
from dataclasses import dataclass, replace

from kvrelay.common.config.overlap import should_overlap
from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.draft import open_draft_model
from kvrelay.common.model.source import ModelSource
from kvrelay.engine.engine import Engine
from kvrelay.engine.loaded_rank import LoadedRank
from kvrelay.engine.quantization.choose import quantized_revision
from kvrelay.engine.speculation.choose import choose_drafter
from kvrelay.engine.speculation.speculator import Speculator
from kvrelay.engine.weights.base import Checkpoint


@dataclass(frozen=True)
class DecodeFiles:
    """The files from which `DecodeParts.load` reads."""

    checkpoint: Checkpoint | None  # None if the output head is loaded already.
    draft: ModelSource | None


class DecodeParts:
    """The decode parts of the engine on a worker's first rank."""

    def __init__(
        self,
        source: ModelSource,
        settings: EngineSettings,
        rank: LoadedRank,
        engine: Engine,
        *,
        prefill_only: bool,
    ) -> None:
        """`engine` is what `build_engine` returned for the other arguments."""
        self.are_loaded = not prefill_only
        self._source = source
        self._settings = settings
        self._rank = rank
        self._runner = engine.runner
        self._speculator = engine.scheduler.speculator

    def open_files(self) -> DecodeFiles:
        """Download, open and hash the files. Any thread may call this while the engine runs.

        Raises `ConfigError` if the weight files are no longer those of the loaded layers.
        """
        if draft := open_draft_model(self._source, self._settings):
            draft.fetch_weights()
        if self._rank.has_head:
            return DecodeFiles(None, draft)
        checkpoint = self._rank.open_checkpoint(self._source)
        found = quantized_revision(checkpoint.revision, self._settings.quantization)
        if found != (loaded := self._rank.info.weights_revision):
            checkpoint.close()
            raise ConfigError(
                f"it must read the output head from {self._source.path}, but the weights there "
                f"have changed from revision {loaded} to {found}. Put the old files back, or "
                "restart the worker."
            )
        return DecodeFiles(checkpoint, draft)

    def load(self, files: DecodeFiles) -> None:
        """Load the parts, on the thread that steps the engine. After an error it still prefills."""
        source, settings, rank = self._source, self._settings, self._rank
        with contextlib.closing(files.checkpoint) if files.checkpoint else contextlib.nullcontext():
            # Both calls raise if the flags conflict, so they come before anything takes memory.
            overlapped = should_overlap(settings, rank.info.device, prefill_only=False)
            drafter = choose_drafter(
                source, settings, None, runner_verifies=rank.verifies_drafts, overlapped=overlapped
            )
            if files.checkpoint:
                rank.load_head(files.checkpoint)
        rank.resize_sampler(self._runner, settings.max_running_requests)
        if drafter:
            if files.draft:
                drafter = rank.load_draft_model(files.draft, source, settings)
            num_draft_tokens = settings.speculative_num_draft_tokens
            self._speculator = Speculator(drafter, num_draft_tokens, rank.info.vocab_size)
        self.are_loaded = True

    def adapt(self, engine: Engine, *, prefill_only: bool) -> Engine:
        """The engine for a role. `engine` must have no request and no step, and is used no more."""
        assert prefill_only or self.are_loaded
        engine.scheduler.speculator = None if prefill_only else self._speculator
        overlapped = should_overlap(self._settings, engine.info.device, prefill_only=prefill_only)
        return replace(engine, overlapped=overlapped)
