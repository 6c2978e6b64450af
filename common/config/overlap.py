"""Whether a worker launches its next batch while one runs."""

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError


def should_overlap(settings: EngineSettings, device: str, *, prefill_only: bool) -> bool:
    """Raises if that is asked for and cannot work."""
    obstacle = None
    if settings.pp_size > 1:
        obstacle = "--pp-size, whose stages already overlap"
    elif settings.enable_hisparse and not prefill_only:
        obstacle = "--enable-hisparse"
    if settings.overlap_schedule == "on" and obstacle:
        raise ConfigError(f"--overlap-schedule on does not work with {obstacle}")
    pays = device == "cuda" and not obstacle  # A CPU finishes each batch as it launches it.
    return {"on": True, "off": False, "auto": pays}[settings.overlap_schedule]
