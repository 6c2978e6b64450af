"""The formats that the Triton kernel multiplies by."""

import torch

from kvrelay.engine.quantization.cuda.fp8 import FP8, FP8_BLOCKS
from kvrelay.engine.quantization.cuda.int4 import INT4
from kvrelay.engine.quantization.cuda.linear import MatmulLauncher
from kvrelay.engine.quantization.cuda.mxfp4 import MXFP4
from kvrelay.engine.quantization.cuda.q4_0 import Q4_0
from kvrelay.engine.quantization.cuda.q8_0 import Q8_0
from kvrelay.engine.quantization.cuda.tiles import FLOAT32_TILES, ROCM_TILES, TILES

FORMATS = {format.name: format for format in (FP8, FP8_BLOCKS, Q8_0, Q4_0, INT4, MXFP4)}


def launcher_for(name: str, dtype: torch.dtype, device: torch.device) -> MatmulLauncher:
    tiles_for_16_bits = ROCM_TILES if torch.version.hip else TILES[name]
    tiles = FLOAT32_TILES if dtype == torch.float32 else tiles_for_16_bits
    return MatmulLauncher(FORMATS[name], tiles, dtype, device)
