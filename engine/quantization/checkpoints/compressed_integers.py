"""The integer formats of compressed-tensors, such as W8A8, W8A16 and W4A16.

Weights and zero points are signed. They are either int8, or are packed into int32 words after
adding half their range. Weights are packed along the inputs, and zero points along the outputs.
"""

import torch
from torch import Tensor

from kvrelay.engine.quantization.checkpoints.integer_matrix import IntegerMatrix, unpack_words
from kvrelay.engine.quantization.checkpoints.module import StoredModule

_ZERO_POINTS = "weight_zero_point"


def read_matrix(module: StoredModule) -> IntegerMatrix:
    outputs, inputs, bits = module.outputs, module.inputs, module.scheme.bits
    is_packed = "weight_packed" in module.tensor_names
    own_names = ("weight_packed", "weight_shape") if is_packed else ("weight",)
    module.refuse_tensors_except(*own_names, "weight_scale", _ZERO_POINTS, "weight_g_idx")
    if is_packed:
        stored = module.read("weight_packed", [torch.int32], (outputs, module.words_for(inputs)))
        shape = module.read("weight_shape", [torch.int32, torch.int64], (2,)).tolist()
        if shape != [outputs, inputs]:
            implied = [outputs, inputs]
            raise module.error("weight_shape", f"is {shape}, but config.json implies {implied}")
    else:
        stored = module.read("weight", [torch.int8], (outputs, inputs))
        _check_range(module, "weight", stored)

    def unpack(rows: range) -> Tensor:
        own = stored[rows.start : rows.stop]
        return unpack_words(own, bits)[:, :inputs] if is_packed else _unsigned(own, bits)

    return IntegerMatrix(
        f"compressed-tensors int{bits}",
        bits,
        range(outputs),
        inputs,
        unpack,
        module.for_each_output(module.read_scales("weight_scale", *module.grid_shapes)),
        _read_zero_points(module),
        module.group_size,
        module.read_group_indices("weight_g_idx"),
    )


def _read_zero_points(module: StoredModule) -> Tensor:
    outputs, bits, middle = module.outputs, module.scheme.bits, 1 << module.scheme.bits - 1
    if not module.scheme.has_zero_points and _ZERO_POINTS not in module.tensor_names:
        return torch.tensor(middle, dtype=torch.uint8).expand(outputs, module.num_groups)
    packed_shape = module.words_for(outputs), module.num_groups
    stored = module.read(_ZERO_POINTS, [torch.int8, torch.int32], packed_shape, *module.grid_shapes)
    if stored.dtype == torch.int32:  # The dtype decides which of the shapes is right.
        words = module.read(_ZERO_POINTS, [torch.int32], packed_shape)
        zero_points = unpack_words(words.T, bits).T[:outputs]
    else:
        signed = module.read(_ZERO_POINTS, [torch.int8], *module.grid_shapes)
        _check_range(module, _ZERO_POINTS, signed)
        zero_points = _unsigned(module.for_each_output(signed), bits)
    # Older versions of compressed-tensors store a symmetric matrix's zero points, which are 0.
    if not module.scheme.has_zero_points and (zero_points != middle).any():
        raise module.error(_ZERO_POINTS, "is not zero, but config.json says it is symmetric")
    return zero_points


def _check_range(module: StoredModule, name: str, signed: Tensor) -> None:
    bits, middle = module.scheme.bits, 1 << module.scheme.bits - 1
    if int(signed.min()) < -middle or int(signed.max()) >= middle:
        raise module.error(name, f"has a value that does not fit in {bits} bits")


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    return signed.view(torch.uint8) + (1 << bits - 1)  # The sum wraps around at 256.
