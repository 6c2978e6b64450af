"""`open_gguf`, which checks a GGUF model, and derives its configuration and tokenizer."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, LlamaFileType, dequantize

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.gguf.config import FLOAT_TYPES, commonest_type, translate_config
from kvrelay.common.model.gguf.fused_tensors import split_fused_tensors
from kvrelay.common.model.gguf.header import GgufFile, Metadata, TensorInfo
from kvrelay.common.model.gguf.parts import read_parts
from kvrelay.common.model.gguf.tensor_names import ROPE_FACTORS, map_tensor_names
from kvrelay.common.model.gguf.tokenizer_folder import tokenizer_folder


@dataclass(frozen=True)
class GgufModel:
    """A GGUF model whose headers have been checked. `GgufCheckpoint` reads its tensors."""

    files: tuple[GgufFile, ...]
    architecture: str  # llama.cpp's name for the family.
    config: ModelConfig
    # Maps a tensor's name in transformers to the GGUF tensors that make up that tensor.
    stored_names: dict[str, list[str]]
    quantization: str | None  # Such as "Q4_K_M", or None if no tensor is quantized.
    folder: Path  # Holds the rebuilt tokenizer files and generation_config.json.


def open_gguf(path: Path) -> GgufModel:
    """Open the model that `path` is any part of. Raise `ConfigError` if it cannot be served."""
    files, metadata = read_parts(path)
    tensors = {name: info for file in files for name, info in file.tensors.items()}
    try:
        config = translate_config(metadata, tensors, _read_rope_factors(files))
        files = tuple(split_fused_tensors(file, config) for file in files)
        stored_names = map_tensor_names(config, (name for file in files for name in file.tensors))
        _check_block_types(tensors)
        folder = tokenizer_folder(files[0], metadata, config.family)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from error
    architecture = metadata["general.architecture"]
    quantization = _quantization_name(metadata, tensors)
    return GgufModel(files, architecture, config, stored_names, quantization, folder)


def _read_rope_factors(files: tuple[GgufFile, ...]) -> list[float] | None:
    for file in files:
        if info := file.tensors.get(ROPE_FACTORS):
            if info.type_name != "F32" or len(info.shape) != 1:
                raise ValueError(f"{ROPE_FACTORS} must be a vector of F32")
            factors = np.fromfile(file.path, "<f4", info.shape[0], offset=info.start)
            if not np.all(np.isfinite(factors) & (factors > 0)):
                raise ValueError(f"{ROPE_FACTORS} is corrupt: its factors must be positive")
            return [float(factor) for factor in factors]
    return None


def _check_block_types(tensors: dict[str, TensorInfo]) -> None:
    """Refuse the types that the `gguf` package cannot dequantize, by trying one row of each."""
    for name, info in {info.type_name: (name, info) for name, info in tensors.items()}.values():
        row = np.zeros(info.num_bytes // int(np.prod(info.shape[:-1])), np.uint8)
        try:
            dequantize(row, GGMLQuantizationType[info.type_name])
        except NotImplementedError:
            raise ValueError(
                f"the block type {info.type_name} of {name} is not supported"
            ) from None


def _quantization_name(metadata: Metadata, tensors: dict[str, TensorInfo]) -> str | None:
    quantized = {name: info for name, info in tensors.items() if info.type_name not in FLOAT_TYPES}
    if not quantized:
        return None
    for file_type in LlamaFileType:
        name = file_type.name.partition("MOSTLY_")[2]
        if file_type == metadata.get("general.file_type") and name not in ("", *FLOAT_TYPES):
            return name
    return commonest_type(quantized)
