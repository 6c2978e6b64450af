"""Reads tensors from GGUF files, and undoes what llama.cpp's converter did to their layout."""

import contextlib
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.gguf.header import TensorInfo
from kvrelay.common.model.gguf.model import GgufModel
from kvrelay.engine.quantization.matrix import Matrix, QuantizedMatrix, to_dense
from kvrelay.engine.weights.gguf_matrix import quantized_matrix
from kvrelay.engine.weights.gguf_part import OpenPart
from kvrelay.engine.weights.watched_file import close_unchanged
from kvrelay.storage.weights_revision import files_revision

_FILES_AT_ONCE = 4
_CPU = torch.device("cpu")
_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The converter reorders the rows of Q and K in these architectures. llama.cpp's RoPE then rotates
# adjacent dimensions, where transformers' rotates a dimension from each half of a head.
_INTERLEAVED_ARCHITECTURES = "llama", "granite", "granitemoe", "granitehybrid"
# The converter adds 1 to the norms of these architectures, whose layers would add 1 themselves.
_ZERO_CENTERED_ARCHITECTURES = "gemma3", "qwen35", "qwen35moe"
_MXFP4_NAN = 255  # As the exponent in a block's first byte.
# For each common block type, the bytes of a block that hold its float16 scales.
_SCALE_BYTES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), slice(0, 2)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), slice(0, 4)),
    **dict.fromkeys(("Q3_K", "Q6_K"), slice(-2, None)),
    "Q2_K": slice(-4, None),
}


class GgufCheckpoint:
    """The `Checkpoint` of a GGUF model. Each read copies one matrix, and nothing is mapped."""

    def __init__(self, model: GgufModel, dtype: torch.dtype, device: torch.device) -> None:
        self.quantization = model.quantization
        self._model, self._dtype, self._device = model, dtype, device
        with contextlib.ExitStack() as on_failure:
            self._parts = [
                on_failure.enter_context(contextlib.closing(OpenPart(file))) for file in model.files
            ]
            with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
                file_digests = list(pool.map(OpenPart.scan, self._parts))
            on_failure.pop_all()
        self._part_of = {name: part for part in self._parts for name in part.tensors}
        described = [
            (name, info.type_name, info.shape, part.digest(name))
            for part in self._parts
            for name, info in part.tensors.items()
        ]
        self.revision = hashlib.sha256(json.dumps(sorted(described)).encode()).hexdigest()[:16]
        self.files_revision = files_revision(file_digests)

    def __contains__(self, name: str) -> bool:
        return name in self._model.stored_names

    def read(
        self, name: str, *shape: int, part: tuple[slice, ...] = (), as_float32: bool = False
    ) -> Tensor:
        dtype = torch.float32 if as_float32 else self._dtype
        if len(self._model.stored_names.get(name, ())) == 2 and name.endswith(".kv_b_proj.weight"):
            tensor = self._read_latent_expansion(name, dtype).reshape(shape)
        else:
            dense = [self._read_dense(stored, dtype) for stored in self._stored_names(name, shape)]
            tensor = (torch.cat(dense) if len(dense) > 1 else dense[0]).reshape(shape)
        is_norm = name.endswith("norm.weight") and ".linear_attn." not in name
        if name.endswith(".A_log"):  # The converter stores -exp(A_log).
            tensor = tensor.double().neg().log()
        elif is_norm and self._model.architecture in _ZERO_CENTERED_ARCHITECTURES:
            tensor = tensor.float() - 1
        # A part is copied, because a view of it would keep the whole tensor in memory.
        return tensor[part].to(self._device, dtype, copy=bool(part)).contiguous()

    def read_quantized(self, name: str, outputs: int, inputs: int) -> QuantizedMatrix | None:
        stored_names = self._stored_names(name, (outputs, inputs))
        type_name, *others = {self._info(stored).type_name for stored in stored_names}
        if type_name in _FLOAT_DTYPES or others:
            return None
        pieces = [self._read_blocks(stored) for stored in stored_names]
        return quantized_matrix(type_name, torch.cat(pieces) if len(pieces) > 1 else pieces[0])

    def read_stack(
        self, name: str, count: int, outputs: int, inputs: int, *, transposed: bool = False
    ) -> Sequence[Matrix]:
        """GGUF has no transposed stacks."""
        [stored] = self._stored_names(name, (count, outputs, inputs))
        # A fused stack's matrix is asked for twice in a row: for its gate rows and its up rows.
        return _LazyStack(count, lru_cache(maxsize=1)(partial(self._read_matrix, stored)))

    def close(self) -> None:
        close_unchanged(self._parts)

    def _info(self, stored: str) -> TensorInfo:
        return self._part_of[stored].tensors[stored]

    def _stored_names(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """The stored tensors that make up `name`, once they are known to have this `shape`."""
        if not (stored_names := self._model.stored_names.get(name)):
            path = self._model.files[0].path
            raise ConfigError(f"the weights in {path} lack the tensor for {name}")
        for stored in stored_names:
            self._check_shape(stored, (shape[0] // len(stored_names), *shape[1:]))
        return stored_names

    def _check_shape(self, stored: str, expected: tuple[int, ...]) -> None:
        found = self._info(stored).shape
        # The converter adds and drops dimensions in recurrent layers' small tensors, and in the
        # one-row gate of a shared expert.
        may_reshape = ".ssm_" in stored or ".ffn_gate_inp_shexp." in stored
        is_reshaped = may_reshape and len(found) != len(expected)
        if (math.prod(found) != math.prod(expected)) if is_reshaped else found != expected:
            raise ConfigError(
                f"{self._model.files[0].path}: {stored} has the shape {found}, but the metadata "
                f"implies {expected}"
            )

    def _read_latent_expansion(self, name: str, dtype: torch.dtype) -> Tensor:
        """Join the halves of DeepSeek's `kv_b_proj`. The converter transposes the keys' half."""
        heads, latent = self._model.config.num_heads, self._model.config.latent
        assert latent is not None
        keys, values = self._model.stored_names[name]
        self._check_shape(keys, (heads, latent.kv_lora_rank, latent.qk_nope_head_dim))
        self._check_shape(values, (heads, latent.v_head_dim, latent.kv_lora_rank))
        return torch.cat([self._read_dense(keys, dtype).mT, self._read_dense(values, dtype)], 1)

    def _read_dense(self, stored: str, dtype: torch.dtype) -> Tensor:
        """A quantized tensor is dequantized to `dtype`. Any other keeps the type that it has."""

        def read_matrix(index: int) -> Tensor:
            matrix = self._read_matrix(stored, index)
            return matrix if isinstance(matrix, Tensor) else to_dense(matrix, dtype, _CPU)

        if len(shape := self._info(stored).shape) == 3:
            return torch.stack([read_matrix(index) for index in range(shape[0])])
        return read_matrix(0)

    def _read_matrix(self, stored: str, index: int) -> Matrix:
        """Read a tensor, or in a stack only the matrix `index`."""
        info, data = self._info(stored), self._read_blocks(stored, index)
        if info.type_name not in _FLOAT_DTYPES:
            return quantized_matrix(info.type_name, data)
        return data.view(_FLOAT_DTYPES[info.type_name]).reshape(info.shape[-2:])

    def _read_blocks(self, stored: str, index: int = 0) -> Tensor:
        """Read uint8 [rows][blocks][bytes of a block], with the rows in transformers' order."""
        info, part = self._info(stored), self._part_of[stored]
        _, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[info.type_name]]
        is_vector = len(info.shape) == 1 and info.type_name not in _FLOAT_DTYPES
        data = part.read(stored, index).view(
            1 if is_vector else info.shape[-2:][0], -1, block_bytes
        )
        if damage := _find_damage(stored, info.type_name, data):
            raise ConfigError(f"{part.path} is corrupt: {stored} {damage}. Download it again.")
        is_rotated = ".attn_q." in stored or ".attn_k." in stored
        if is_rotated and self._model.architecture in _INTERLEAVED_ARCHITECTURES:
            pairs = data.view(-1, self._model.config.head_dim // 2, 2, *data.shape[1:])
            return pairs.transpose(1, 2).reshape(data.shape)
        return data


def _find_damage(stored: str, type_name: str, data: Tensor) -> str | None:
    """GGUF has no checksums, so look for values that no working model has."""
    if stored.endswith("_norm.weight") and not data.any():
        return "is all zeros, as in a download that did not finish"
    if type_name == "MXFP4":
        return "has values that are not finite" if data[..., 0].max() == _MXFP4_NAN else None
    if type_name in _FLOAT_DTYPES:
        values = data.view(_FLOAT_DTYPES[type_name])
    elif type_name in _SCALE_BYTES:
        values = data[..., _SCALE_BYTES[type_name]].contiguous().view(torch.float16)
    else:
        return None
    is_finite = all(extreme.isfinite() for extreme in values.aminmax())
    return None if is_finite else "has values that are not finite"


@dataclass(frozen=True)
class _LazyStack(Sequence[Matrix]):
    """A stack that reads an expert's matrix when asked for it, so a rank reads only its own."""

    num_experts: int
    read_matrix: Callable[[int], Matrix]

    def __len__(self) -> int:
        return self.num_experts

    def __getitem__(self, expert: Any) -> Any:
        return self.read_matrix(range(self.num_experts)[expert])
