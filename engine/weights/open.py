"""Opens a model's weights with the `Checkpoint` for their file format."""

import torch

from kvrelay.common.model.source import ModelSource
from kvrelay.engine.weights.base import Checkpoint
from kvrelay.engine.weights.safetensors_checkpoint import SafetensorsCheckpoint


def open_checkpoint(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Checkpoint:
    """Download any weights that are missing, and open them."""
    if source.gguf:
        # Imported late, since other models do not need the `gguf` package.
        from kvrelay.engine.weights.gguf_checkpoint import GgufCheckpoint

        return GgufCheckpoint(source.gguf, dtype, device)
    source.fetch_weights()
    return SafetensorsCheckpoint(source.folder, dtype, device, source.config.quantization)
