"""Picks the `LinearMethod` of a model, once, at start-up."""

from kvrelay.common.errors import ConfigError
from kvrelay.engine.quantization.base import LinearMethod
from kvrelay.engine.quantization.dense import DenseMethod


def linear_method(quantization: str | None, dense: DenseMethod) -> LinearMethod:
    kernels, device = dense.kernels, dense.device
    if quantization is None:
        return dense
    if device.type != "cuda":
        raise ConfigError(
            f"--quantization {quantization} needs a CUDA GPU, but this worker runs on "
            f"{device.type}. Leave the flag out, or pass --device cuda."
        )
    # These modules import Triton, which only the `cuda` extra installs.
    from kvrelay.engine.quantization.cuda.formats import launcher_for
    from kvrelay.engine.quantization.cuda.linear import QuantizedMethod

    launcher = launcher_for(quantization, kernels.activation_dtype, device)
    return QuantizedMethod(launcher, dense)


def quantized_revision(revision: str, quantization: str | None) -> str:
    """Add the format to `revision`, a hash of the weights, since quantization changes the KV.

    Workers compare the revision before they exchange KV, and it is in the keys of stored pages.
    """
    return f"{revision}+{quantization}" if quantization else revision
