"""GPTQ: 4- or 8-bit codes, with a scale and a zero point for each group of inputs.

The tensors are transposed. An int32 word of `qweight` holds adjacent inputs, and a word of `qzeros`
holds adjacent outputs. `g_idx` says which group each input is in. The layout "gptq" stores each
zero point minus 1, and "gptq_v2" stores the zero point itself.
"""

import torch

from kvrelay.engine.quantization.checkpoints.integer_matrix import IntegerMatrix, unpack_words
from kvrelay.engine.quantization.checkpoints.module import StoredModule

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}  # By the bits of a code.


def read_matrix(module: StoredModule) -> IntegerMatrix:
    module.refuse_tensors_except("qweight", "qzeros", "scales", "g_idx")
    outputs, inputs, bits = module.outputs, module.inputs, module.scheme.bits
    words = module.read("qweight", [torch.int32], (module.words_for(inputs), outputs))
    zero_words = module.read(
        "qzeros", [torch.int32], (module.num_groups, module.words_for(outputs))
    )
    if module.scheme.layout == "gptq":
        # The GPTQModel library subtracts the 1s from whole int32 words, so a zero point of 0
        # borrows from its neighbor. Adding to whole words undoes that, as GPTQModel's loader does.
        zero_words = zero_words + _ONE_IN_EACH_CODE[bits]
    return IntegerMatrix(
        f"gptq int{bits}",
        bits,
        range(outputs),
        inputs,
        lambda rows: unpack_words(words[:, rows.start : rows.stop].T, bits)[:, :inputs],
        module.read_scales("scales", (module.num_groups, outputs)).T,
        unpack_words(zero_words, bits).T[:outputs],
        module.group_size,
        module.read_group_indices("g_idx"),
    )
