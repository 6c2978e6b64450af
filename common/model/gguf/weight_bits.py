"""The bits that a GGUF model's weights take in memory, for `memory_fit.py`.

A device keeps the block types that it has kernels for. It dequantizes all others to 16 bits.
"""

import math
from collections import Counter
from typing import TYPE_CHECKING

from kvrelay.common.model.gguf.tensor_names import LAYER_TENSOR

if TYPE_CHECKING:  # Importing it would make every model's start-up import the `gguf` package.
    from kvrelay.common.model.gguf.model import GgufModel

CPU_TYPES = "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"
GPU_TYPES = "Q4_0", "Q8_0", "MXFP4"
# A layer's number and whether the tensors are its routed experts, or None for the embeddings.
Part = tuple[int, bool] | None


def bits_by_part(model: "GgufModel", kept_types: tuple[str, ...]) -> dict[Part, float]:
    """The mean bits of a weight in each part's matrices. Files often mix types between parts."""
    weights, bits = Counter[Part](), Counter[Part]()
    for name, info in (entry for file in model.files for entry in file.tensors.items()):
        match, count = LAYER_TENSOR.fullmatch(name), math.prod(info.shape)
        if len(info.shape) > 1 and (match or name.endswith("token_embd.weight")):
            part = (int(match[1]), "_exps.weight" in name) if match else None
            weights[part] += count
            bits[part] += 8 * info.num_bytes if info.type_name in kept_types else 16 * count
    return {part: bits[part] / weights[part] for part in weights}


def dequantized_types(model: "GgufModel", kept_types: tuple[str, ...]) -> list[str]:
    """The model's quantized block types that are not among `kept_types`."""
    found = {info.type_name for file in model.files for info in file.tensors.values()}
    return sorted(found - {*kept_types, "F32", "F16", "BF16"})
