"""Writes the tensors in this folder with the formats' own libraries. No test runs this script.

    pip install --no-deps --target LIBRARIES autoawq==0.2.9 auto-gptq==0.7.1 auto-round==0.16.1 \\
        compressed-tensors==0.10.2 accelerate datasets dill multiprocess pandas py-cpuinfo pyarrow
    PYTHONPATH=LIBRARIES python -m tests.engine.quantization.checkpoints.packed.write_packed

Each library packs the weights of `draw_matrix`, and must itself unpack them to the same values.
"""

import importlib.util
import sys

import torch
from safetensors.torch import save_file

from tests.support.quantized_checkpoints import MATRICES, PACKED, PACKED_FOLDER, draw_matrix


def skip_init(*packages):
    """Import packages without their `__init__.py`, which would need an old transformers."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def with_autoawq(packed, linear, scales, zero_points, groups):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    sizes = packed.bits, packed.group_size
    layer = WQLinear_GEMM.from_linear(linear, *sizes, scales=scales.T, zeros=zero_points.T)
    unpacked = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), *sizes)
    return layer.state_dict(), unpacked.T


def with_auto_gptq(*arguments):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    return _with_gptq_layer(QuantLinear, *arguments)


def with_auto_round(*arguments):
    from auto_round_extension.torch.qlinear_torch import QuantLinear

    return _with_gptq_layer(QuantLinear, *arguments)


def _with_gptq_layer(layer_class, packed, linear, scales, zero_points, groups):
    outputs, inputs = linear.weight.shape
    layer = layer_class(packed.bits, packed.group_size, inputs, outputs, False)
    layer.device = "cpu"
    layer.pack(linear, scales, zero_points, groups)
    tensors = layer.state_dict() | {"scales": layer.scales.half()}
    layer.scales = layer.scales.float()
    return tensors, layer(torch.eye(inputs)).T


def with_compressed_tensors(packed, linear, scales, zero_points, groups):
    """Later versions of compressed-tensors no longer write `weight_g_idx`."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    how = QuantizationArgs(**packed.config["config_groups"]["group_0"]["weights"])
    compressor = PackedQuantizationCompressor()
    tensors = compressor.compress_weight(linear.weight.data, scales, how, g_idx=groups)
    tensors |= {"weight_scale": scales, "weight_g_idx": groups}
    return tensors | {"weight_scale": scales.bfloat16()}, compressor.decompress_weight(tensors, how)


WRITERS = {
    "awq": with_autoawq,
    "gptq": with_auto_gptq,
    "gptq_8_bits": with_auto_gptq,
    "gptq_act_order": with_auto_gptq,
    "gptq_v2": with_auto_round,
    "compressed_act_order": with_compressed_tensors,
}

if __name__ == "__main__":
    skip_init("awq", "auto_gptq", "auto_gptq.nn_modules")
    for case, write in WRITERS.items():
        stored = {}
        for module, (outputs, inputs) in MATRICES.items():
            weight, *quantization = draw_matrix(case, module)
            linear = torch.nn.Linear(inputs, outputs, bias=False)
            linear.weight.data = weight.clone()
            tensors, unpacked = write(PACKED[case], linear, *quantization)
            assert torch.equal(unpacked, weight), (case, module)
            stored |= {f"{module}.{name}": tensor.contiguous() for name, tensor in tensors.items()}
        save_file(stored, PACKED_FOLDER / f"{case}.safetensors")
