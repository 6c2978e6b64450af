"""AWQ in its GEMM layout: 4-bit weights, with a scale and a zero point for each group of inputs.

The tensors are transposed, so `qweight` is [inputs][words]. An int32 word of `qweight` or `qzeros`
holds eight adjacent outputs: first the four even ones, and then the four odd ones.
"""

import torch
from torch import Tensor

from kvrelay.engine.quantization.checkpoints.integer_matrix import IntegerMatrix, unpack_words
from kvrelay.engine.quantization.checkpoints.module import StoredModule

_OUTPUTS_IN_WORD = 8


def read_matrix(module: StoredModule) -> IntegerMatrix:
    module.refuse_tensors_except("qweight", "qzeros", "scales")
    outputs, num_words = module.outputs, module.words_for(module.outputs)
    words = module.read("qweight", [torch.int32], (module.inputs, num_words))
    zero_words = module.read("qzeros", [torch.int32], (module.num_groups, num_words))
    return IntegerMatrix(
        "awq",
        module.scheme.bits,
        range(outputs),
        module.inputs,
        lambda rows: _unpack_outputs(words, rows),
        module.read_scales("scales", (module.num_groups, outputs)).T,
        _unpack_outputs(zero_words, range(outputs)),
        module.group_size,
    )


def _unpack_outputs(words: Tensor, outputs: range) -> Tensor:
    """Unpack the given `outputs` of int32 [columns][words] into uint8 [outputs][columns]."""
    first_word, skipped = divmod(outputs.start, _OUTPUTS_IN_WORD)
    own_words = words[:, first_word : -(-outputs.stop // _OUTPUTS_IN_WORD)]
    # From [column][word][even or odd][pair] to [word][pair][even or odd][column].
    codes = unpack_words(own_words, 4).view(len(words), -1, 2, 4).permute(1, 3, 2, 0)
    return codes.reshape(-1, len(words))[skipped : skipped + len(outputs)].contiguous()
