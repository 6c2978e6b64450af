"""Picks the `LinearMethod` of a model, once, at start-up."""

from kvrelay.common.errors import ConfigError
from kvrelay.engine.quantization.base import LinearMethod
from kvrelay.engine.quantization.cpu import CpuMethod
from kvrelay.engine.quantization.dense import DenseMethod


def linear_method(quantization: str | None, dense: DenseMethod) -> LinearMethod:
    """Return the method for the device of `dense`. `quantization` is `--quantization`'s value."""
    if dense.device.type == "cpu":
        if quantization == "fp8":
            raise ConfigError("--quantization fp8 needs a CUDA GPU. On a CPU, use q8_0 or q4_0.")
        return CpuMethod(quantization, dense)
    # Imported late, since the CUDA method needs Triton, which only the `cuda` extra installs.
    from kvrelay.engine.quantization.cuda.method import cuda_linear_method

    return cuda_linear_method(quantization, dense)


def quantized_revision(revision: str, quantization: str | None) -> str:
    """Add the format to `revision`, a hash of the weights, since quantization changes the KV.

    Workers compare the revision before they exchange KV, and the keys of stored pages include it.
    """
    return f"{revision}+{quantization}" if quantization else revision
