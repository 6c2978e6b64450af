"""Finds the quantized modules of a safetensors checkpoint, and reads each with its format's reader.

To add a format, write its reader and add it to `_READERS`. Then let `common/model/quantization.py`
make a `WeightScheme` whose `layout` is the reader's key.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import astuple

from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import QuantizationConfig, WeightScheme
from kvrelay.engine.quantization.checkpoints import awq, compressed_integers, fp8, gptq, mlx_affine
from kvrelay.engine.quantization.checkpoints.module import StoredModule
from kvrelay.engine.quantization.matrix import QuantizedMatrix

# By `WeightScheme.layout`.
_READERS: dict[str, Callable[[StoredModule], QuantizedMatrix]] = {
    "fp8": fp8.read_matrix,
    "compressed-integers": compressed_integers.read_matrix,
    "awq": awq.read_matrix,
    "gptq": gptq.read_matrix,
    "gptq_v2": gptq.read_matrix,
    "mlx": mlx_affine.read_matrix,
}
# A module is quantized if it has a tensor from either set.
_PACKED_WEIGHTS = frozenset({"qweight", "weight_packed"})
_SCALES = frozenset({"scales", "weight_scale", "weight_scale_inv"})
# The scales of a stack of experts that has no module of its own. The group is the stack's name.
_STACK_SCALES = re.compile(r"(.+\.experts\.\w+_proj)_scale(?:_inv)?")


class QuantizedModules:
    """A checkpoint's quantized matrices, for `SafetensorsCheckpoint` to read.

    A matrix is named "MODULE.weight", as if it were unquantized. `tensor_names` are the names that
    `read_tensor` takes, which lack a multimodal checkpoint's "language_model.".
    """

    def __init__(
        self,
        config: QuantizationConfig | None,
        tensor_names: Iterable[str],
        read_tensor: Callable[[str], Tensor],
    ) -> None:
        self._config, self._read_tensor = config, read_tensor
        self._tensors_of: dict[str, set[str]] = defaultdict(set)
        stacks = []
        for name in tensor_names:
            module, _, tensor = name.rpartition(".")
            self._tensors_of[module].add(tensor)
            if match := _STACK_SCALES.fullmatch(name):
                stacks.append(match[1])
        # Without a configuration, a scale beside a 16-bit weight is a leftover and has no effect.
        signs = _PACKED_WEIGHTS | _SCALES if config else _PACKED_WEIGHTS
        self._schemes = {
            f"{module}.weight": _scheme_of(module, config) if config else None
            for module, tensors in self._tensors_of.items()
            if tensors & signs
        }
        if config:
            self._schemes |= {stack: _scheme_of(stack, config) for stack in stacks}
        has_mxfp4 = any("down_proj_blocks" in tensors for tensors in self._tensors_of.values())
        self.method = config.method if config and (self._schemes or has_mxfp4) else None

    def __contains__(self, name: str) -> bool:
        return name in self._schemes

    def read(self, name: str, outputs: int, inputs: int) -> QuantizedMatrix:
        module = name.removesuffix(".weight")
        if self._config is None:
            raise ConfigError(f"{module} is quantized, but config.json has no quantization_config")
        if (scheme := self._schemes[name]) is None:
            raise ConfigError(f"{module} is quantized, but no target in config.json matches it")
        tensors = self._tensors_of[module]
        stored = StoredModule(module, outputs, inputs, scheme, tensors, self._read_tensor)
        return _READERS[scheme.layout](stored)

    def read_stack(
        self, name: str, count: int, outputs: int, inputs: int, *, transposed: bool
    ) -> list[QuantizedMatrix]:
        """Read a tensor that has a matrix for each of `count` experts, as its scales also have."""
        scheme = self._schemes[name]
        if scheme is None or scheme.layout != "fp8" or transposed:
            raise ConfigError(
                f"{name} is a quantized stack of experts, in a format that is not supported"
            )
        module, _, tensor = name.rpartition(".")
        suffix = "_scale_inv" if f"{tensor}_scale_inv" in self._tensors_of[module] else "_scale"
        weights, scales = self._read_tensor(name), self._read_tensor(name + suffix)
        if weights.shape[:1] != (count,) or scales.shape[:1] != (count,):
            raise ConfigError(f"{name} and its scales must each have {count} experts")

        def read_expert(number: int) -> QuantizedMatrix:
            own = {"weight": weights[number], "weight_scale": scales[number]}
            stored = StoredModule(
                f"{name}[{number}]", outputs, inputs, scheme, own, lambda n: own[n.split(".")[-1]]
            )
            return fp8.read_matrix(stored)

        return [read_expert(number) for number in range(count)]

    def revision_with_schemes(self, revision: str) -> str:
        """Mix each module's `WeightScheme` into `revision`, a hash of the weights.

        The schemes decide what the bytes mean. An unquantized checkpoint's hash stays as it is.
        """
        if self.method is None:
            return revision
        schemes = {name: astuple(scheme) for name, scheme in self._schemes.items() if scheme}
        described = json.dumps([revision, schemes], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[: len(revision)]


def _scheme_of(module: str, config: QuantizationConfig) -> WeightScheme | None:
    # A multimodal config.json has "language_model" before or after "model", depending on the
    # version of transformers that wrote the file.
    names = module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1)
    for name in names:
        if name in config.by_name:
            return config.by_name[name]
    matches = (scheme for pattern, scheme in config.by_pattern if any(map(pattern.match, names)))
    return next(matches, None)
