"""Decides `--overlap-schedule`: whether a worker launches its next batch while one runs."""

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError


def should_overlap(settings: EngineSettings, device: str, *, prefill_only: bool) -> bool:
    """Whether to run the overlapped loop. Raises if the flag is `on` but cannot work."""
    conflict = None
    if settings.pp_size > 1:
        conflict = "--pp-size, whose stages already overlap"
    elif settings.enable_hisparse and not prefill_only:
        conflict = "--enable-hisparse"
    elif _asks_for_speculation(settings) and not prefill_only:
        conflict = "speculative decoding, which drafts from the tokens of the step before"
    if settings.overlap_schedule == "on" and conflict:
        raise ConfigError(f"--overlap-schedule on does not work with {conflict}")
    # On a CPU, launching a batch also runs it to its end, so nothing could overlap.
    is_useful = device != "cpu" and not conflict
    return {"on": True, "off": False, "auto": is_useful}[settings.overlap_schedule]


def _asks_for_speculation(settings: EngineSettings) -> bool:
    if settings.speculative_algorithm == "auto":
        return bool(settings.speculative_draft_model_path)
    return settings.speculative_algorithm != "off"
