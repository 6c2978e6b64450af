"""Decides `--speculative-algorithm`: which drafter a decode worker uses, if any."""

import logging

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import ModelSource
from kvrelay.engine.speculation.base import Drafter
from kvrelay.engine.speculation.ngram import NgramDrafter

logger = logging.getLogger(__name__)


def choose_drafter(
    source: ModelSource,
    settings: EngineSettings,
    draft_model: Drafter | None,
    *,
    runner_verifies: bool,
    overlapped: bool,
) -> Drafter | None:
    """The worker's drafter, or None. Raises if the flags ask for one that cannot work."""
    algorithm = _named_algorithm(settings)
    if algorithm == "off":
        return None
    if conflict := _conflict(source, settings, verifies=runner_verifies, overlapped=overlapped):
        if algorithm != "auto":
            raise ConfigError(f"speculative decoding ({algorithm}) does not work with {conflict}")
        logger.info("speculative decoding is off: it does not work with %s", conflict)
        return None
    return draft_model or NgramDrafter()


def _named_algorithm(settings: EngineSettings) -> str:
    """`--speculative-algorithm`, except that a draft model's path turns `auto` to `standalone`."""
    algorithm, path = settings.speculative_algorithm, settings.speculative_draft_model_path
    if algorithm == "standalone" and not path:
        raise ConfigError("--speculative-algorithm standalone needs --speculative-draft-model-path")
    if algorithm == "ngram" and path:
        raise ConfigError("--speculative-algorithm ngram takes no --speculative-draft-model-path")
    return "standalone" if algorithm == "auto" and path else algorithm


def _conflict(
    source: ModelSource, settings: EngineSettings, *, verifies: bool, overlapped: bool
) -> str | None:
    """What keeps this worker from verifying drafts, as the end of an error message, or None."""
    if settings.pp_size > 1:
        return "--pp-size, whose stages already work on several steps at once"
    if settings.enable_hisparse:
        return "--enable-hisparse, which selects KV for one new token at a time"
    if source.config.recurrent:
        return "recurrent layers, whose state cannot go back to before a rejected token"
    if not verifies:
        return "this device, whose runner samples one token for each request"
    if overlapped:
        return (
            "the overlapped loop, which plans a step before it knows the tokens of the last one "
            "(pass --overlap-schedule off to speculate)"
        )
    return None
