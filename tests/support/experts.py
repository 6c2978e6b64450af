"""Random layers of routed experts, for comparing the CUDA kernels with the torch version."""

from dataclasses import replace

import torch

from kvrelay.common.model.config import ExpertsConfig
from kvrelay.engine.kernels.base import ExpertRouting
from kvrelay.engine.kernels.reference.kernels import TorchKernels
from kvrelay.engine.quantization.dense import DenseMethod

SOFTMAX = ExpertsConfig((0,), count=5, per_token=3, width=32)
# The routing rules and activations of the families.
RULES = {
    "qwen3_moe": SOFTMAX,
    "unnormalized": replace(SOFTMAX, normalize=False, per_token=1),
    "gemma4": replace(SOFTMAX, activation="gelu"),
    "gpt_oss": replace(SOFTMAX, activation="clamped_swiglu", swiglu_alpha=1.7, swiglu_limit=0.8),
    "deepseek": replace(
        SOFTMAX, count=9, scoring="sigmoid", scale=2.5, groups=3, groups_per_token=2
    ),
}


def dense_matrix(outputs, inputs):
    return (torch.randn(outputs, inputs) * inputs**-0.5).bfloat16().float()


def choice_bias(count, device):
    return torch.randn(count, device=device) / 4


def expert_layers(config, dtype, device, hidden=96, own=None, makers=(dense_matrix,), biases=False):
    """One layer on the CUDA path, and the same in float32 torch. Experts take `makers` in turn."""
    from kvrelay.engine.kernels.triton.kernels import TritonKernels
    from kvrelay.engine.quantization.cuda.method import cuda_linear_method

    torch.manual_seed(0)
    own = own or range(config.count)
    bias = choice_bias(config.count, device) if config.scoring == "sigmoid" else None
    scales = torch.rand(config.count, device=device) + 1 if config.activation == "gelu" else None
    routing = ExpertRouting(config, own, hidden, config.width, bias, scales)
    ours = cuda_linear_method(None, DenseMethod(TritonKernels(dtype), dtype, device))
    reference = DenseMethod(TorchKernels(torch.float32), torch.float32, device)

    def draw(*shape):
        return [
            (
                makers[n % len(makers)](*shape),
                torch.randn(shape[0], device=device) if biases else None,
            )
            for n in own
        ]

    projections = draw(2 * config.width, hidden), draw(hidden, config.width)
    return [
        method.experts(
            routing, *([method.linear([matrix], b) for matrix, b in each] for each in projections)
        )
        for method in (ours, reference)
    ]
