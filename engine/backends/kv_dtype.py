"""The check of `--kv-cache-dtype` that every `DeviceBackend` shares."""

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig


def check_quantized_kv(config: ModelConfig, settings: EngineSettings) -> None:
    """Raise `ConfigError` if the worker would use kernels that cannot read 8-bit KV."""
    flag = f"--kv-cache-dtype {settings.kv_cache_dtype}"
    if config.latent:
        raise ConfigError(
            f"{flag} does not work with this model's latent attention, whose kernels read only "
            "16-bit and 32-bit KV. Leave the flag out."
        )
    if settings.enable_hisparse:
        raise ConfigError(
            f"{flag} does not work with --enable-hisparse, whose kernels select and swap only "
            "16-bit and 32-bit KV. Leave one of the two flags out."
        )
