"""Opens a model's weights with the `Checkpoint` for their file format."""

import torch

from kvrelay.common.model.files import fetch_weights
from kvrelay.common.model.source import ModelSource
from kvrelay.engine.weights.base import Checkpoint
from kvrelay.engine.weights.safetensors_checkpoint import SafetensorsCheckpoint


def open_checkpoint(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Checkpoint:
    """Download any weights that are missing, and open them."""
    fetch_weights(source.name, source.folder)
    return SafetensorsCheckpoint(source.folder, dtype, device, source.config.quantization)
