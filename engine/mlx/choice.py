"""Decides whether a worker runs on MLX, and says why it cannot. This module does not import MLX."""

import logging
import platform
from importlib.util import find_spec

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import ModelSource

logger = logging.getLogger(__name__)

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def uses_mlx(source: ModelSource, settings: EngineSettings) -> bool:
    """Whether `--device` means MLX. Raises if the flag names MLX, and MLX cannot serve."""
    if settings.device == "mlx":
        if obstacle := _find_obstacle(source, settings):
            raise ConfigError(f"--device mlx {obstacle}. Use --device cpu or --device cuda.")
        if not find_spec("mlx"):
            raise ConfigError("--device mlx needs MLX. In a clone, run: ./run setup mlx")
        return True
    if settings.device != "auto" or not _is_apple_silicon():
        return False
    if obstacle := _find_obstacle(source, settings):
        logger.info("running on the CPU, because --device mlx %s", obstacle)
        return False
    algorithm, draft_model = settings.speculative_algorithm, settings.speculative_draft_model_path
    if algorithm != "off" and (algorithm != "auto" or draft_model):
        logger.info("running on the CPU, because --device mlx has no speculative decoding")
        return False
    if not find_spec("mlx"):
        logger.info("running on the CPU. To use this Mac's GPU, run: ./run setup mlx")
        return False
    return True


def _is_apple_silicon() -> bool:
    return (platform.system(), platform.machine()) == ("Darwin", "arm64")


def _find_obstacle(source: ModelSource, settings: EngineSettings) -> str | None:
    """What the MLX runner lacks for this model and these flags, as the end of a sentence."""
    config = source.config
    if config.family not in _FAMILIES:
        return f"runs only the model types {', '.join(_FAMILIES)}, and not {config.family}"
    if source.gguf:
        return "does not read GGUF files"
    if config.quantization and config.quantization.method != "mlx":
        return f"reads only MLX's own quantized checkpoints, and not {config.quantization.method}"
    if settings.quantization:
        return "does not take --quantization, since MLX has quantized checkpoints of its own"
    if settings.num_ranks > 1:
        return "runs a worker in one process, so it takes neither --tp-size nor --pp-size"
    if settings.enable_hisparse:
        return "has no sparse attention, which --enable-hisparse needs"
    if settings.kv_cache_dtype != "auto":
        return f"has no attention over 8-bit KV (--kv-cache-dtype {settings.kv_cache_dtype})"
    if settings.cpu_kernels != "auto":
        return "does not use the kernels that --cpu-kernels names"
    return None
