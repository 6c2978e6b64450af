"""Random matrices in each format of the CPU kernels, with weights from an independent decoder."""

import gguf
import torch

from kvrelay.engine.kernels.blocks import Blocks, integer_blocks
from kvrelay.engine.quantization.checkpoints.mxfp4 import Mxfp4Matrix

# Where each format has a float16, which random bytes could make a NaN.
_HALVES = {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}


def random_blocks(name, outputs, inputs, fill=None, group=64):
    """Return the blocks and their float32 weights. `fill` gives all code bytes one value."""
    if name.startswith("INT"):
        bits = int(name[3:])
        codes = _bytes((outputs, inputs), fill) >> (8 - bits)
        scales = torch.randn(outputs, inputs // group)
        zero_points = torch.randint(1 << bits, scales.shape)
        centered = codes.view(outputs, -1, group) - zero_points[..., None]
        weights = (centered * scales[..., None]).flatten(1)
        return integer_blocks(codes, scales, zero_points, bits), weights
    kind = gguf.GGMLQuantizationType[name]
    if name == "MXFP4":
        codes = _bytes((outputs, inputs // 32, 32), fill) >> 4
        exponents = torch.randint(120, 130, codes.shape[:2], dtype=torch.uint8)
        as_gguf = torch.cat([exponents[..., None], codes[..., :16] | codes[..., 16:] << 4], -1)
        weights = torch.from_numpy(gguf.dequantize(as_gguf.flatten(1).numpy(), kind))
        return Mxfp4Matrix(codes[..., ::2] | codes[..., 1::2] << 4, exponents).blocks(), weights
    block_inputs, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    data = _bytes((outputs, inputs // block_inputs, block_bytes), fill)
    for at in _HALVES.get(name, [0]):
        data[..., at : at + 2] = torch.randn(*data.shape[:2], 1).half().view(torch.uint8)
    weights = torch.from_numpy(gguf.dequantize(data.flatten(1).numpy(), kind))
    return Blocks(name, block_inputs, data), weights


def rounded_to_8_bits(x):
    """The activations as the integer kernels see them."""
    runs = x.unflatten(1, (-1, 32))
    scales = runs.abs().amax(2, keepdim=True) / 127
    return ((runs * scales.reciprocal()).round().nan_to_num(0, 0, 0).double() * scales).flatten(1)


def _bytes(shape, fill):
    if fill is None:
        return torch.randint(256, shape, dtype=torch.uint8)
    return torch.full(shape, fill, dtype=torch.uint8)
