"""Reads tensors from GGUF files, and undoes what llama.cpp's converter did to their layout."""

import contextlib
import hashlib
import json
import math
import os
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.gguf.header import GgufFile, TensorInfo
from kvrelay.common.model.gguf.model import GgufModel
from kvrelay.engine.quantization.matrix import Matrix, to_dense
from kvrelay.engine.weights.gguf_matrix import GgufMatrix
from kvrelay.engine.weights.watched_file import WatchedFile, close_unchanged
from kvrelay.storage.weights_revision import file_hash, files_revision

_READ_BYTES = 1 << 18  # The size of one read, which stays in the CPU's cache for both hashes.
_FILES_AT_ONCE = 4
_CPU = torch.device("cpu")
_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The converter reorders the rows of Q and K in these architectures. llama.cpp's RoPE then rotates
# adjacent dimensions, where transformers' rotates a dimension from each half of a head.
_INTERLEAVED_ARCHITECTURES = "llama", "granite", "granitehybrid"
# For each common block type, the bytes of a block that hold its float16 scales.
_SCALE_BYTES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), slice(0, 2)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), slice(0, 4)),
    **dict.fromkeys(("Q3_K", "Q6_K"), slice(-2, None)),
    "Q2_K": slice(-4, None),
}


class GgufCheckpoint:
    """The `Checkpoint` of a GGUF model. Each read copies one tensor, and nothing is mapped."""

    def __init__(self, model: GgufModel, dtype: torch.dtype, device: torch.device) -> None:
        self.quantization = model.quantization
        self._model, self._dtype, self._device = model, dtype, device
        with contextlib.ExitStack() as on_failure:
            self._parts = [
                on_failure.enter_context(contextlib.closing(_OpenPart(file)))
                for file in model.files
            ]
            with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
                file_digests = list(pool.map(_OpenPart.scan, self._parts))
            on_failure.pop_all()
        self._part_of = {name: part for part in self._parts for name in part.tensors}
        described = [
            (name, info.type_name, info.shape, part.digests[name])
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
        pieces = [self._read_stored(stored) for stored in self._stored_names(name, shape)]
        dense = [p if isinstance(p, Tensor) else to_dense(p, dtype, _CPU) for p in pieces]
        tensor = (torch.cat(dense) if len(dense) > 1 else dense[0]).reshape(shape)
        if name.endswith(".A_log"):  # The converter stores -exp(A_log).
            tensor = tensor.double().neg().log()
        elif name.endswith("norm.weight") and self._model.architecture == "gemma3":
            tensor = tensor.float() - 1  # The converter adds the 1 that Gemma's norms add.
        # A part is copied, because a view of it would keep the whole tensor in memory.
        return tensor[part].to(self._device, dtype, copy=bool(part)).contiguous()

    def read_quantized(self, name: str, outputs: int, inputs: int) -> GgufMatrix | None:
        stored_names = self._stored_names(name, (outputs, inputs))
        type_name, *others = {self._info(stored).type_name for stored in stored_names}
        if type_name in _FLOAT_DTYPES or others:
            return None
        pieces = [self._read_blocks(stored) for stored in stored_names]
        return GgufMatrix(type_name, torch.cat(pieces) if len(pieces) > 1 else pieces[0])

    def read_stack(
        self, name: str, count: int, outputs: int, inputs: int, *, transposed: bool = False
    ) -> list[Matrix]:
        """GGUF has no transposed stacks."""
        [stored] = self._stored_names(name, (count, outputs, inputs))
        stack = self._read_stored(stored)
        if isinstance(stack, Tensor):
            return [*stack]
        assert isinstance(stack, GgufMatrix)
        experts = stack.data.view(count, outputs, -1, stack.data.shape[-1])
        return [GgufMatrix(stack.format_name, data) for data in experts]

    def close(self) -> None:
        close_unchanged(self._parts)

    def _info(self, stored: str) -> TensorInfo:
        return self._part_of[stored].tensors[stored]

    def _stored_names(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """The stored tensors that make up `name`, once they are known to have this `shape`."""
        path = self._model.files[0].path
        if not (stored_names := self._model.stored_names.get(name)):
            raise ConfigError(f"the weights in {path} lack the tensor for {name}")
        expected = shape[0] // len(stored_names), *shape[1:]
        for stored in stored_names:
            found = self._info(stored).shape
            # The converter adds and drops dimensions in Mamba's small tensors.
            is_reshaped = ".ssm_" in stored and len(found) != len(expected)
            if (math.prod(found) != math.prod(expected)) if is_reshaped else found != expected:
                raise ConfigError(
                    f"{path}: {stored} has the shape {found}, but the metadata implies {expected}"
                )
        return stored_names

    def _read_stored(self, stored: str) -> Matrix:
        info, data = self._info(stored), self._read_blocks(stored)
        if info.type_name not in _FLOAT_DTYPES:
            return GgufMatrix(info.type_name, data)
        return data.view(_FLOAT_DTYPES[info.type_name]).reshape(info.shape)

    def _read_blocks(self, stored: str) -> Tensor:
        """Read uint8 [rows][blocks][bytes of a block], with the rows in transformers' order."""
        info, part = self._info(stored), self._part_of[stored]
        _, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[info.type_name]]
        is_vector = len(info.shape) == 1 and info.type_name not in _FLOAT_DTYPES
        data = part.read(stored).view(1 if is_vector else info.shape[0], -1, block_bytes)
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
    if type_name in _FLOAT_DTYPES:
        values = data.view(_FLOAT_DTYPES[type_name])
    elif type_name in _SCALE_BYTES:
        values = data[..., _SCALE_BYTES[type_name]].contiguous().view(torch.float16)
    else:
        return None
    is_finite = all(extreme.isfinite() for extreme in values.aminmax())
    return None if is_finite else "has values that are not finite"


class _OpenPart(WatchedFile):
    """One open GGUF file (a model that is not split has one part), and its tensors' hashes."""

    def __init__(self, file: GgufFile) -> None:
        super().__init__(file.path)
        self.tensors = file.tensors
        self.digests: dict[str, str] = {}  # Of each tensor's bytes. Filled by `scan`.
        self._header = file

    def scan(self) -> str:
        """Hash each tensor in one pass over the file. Return the digest of the whole file."""
        file_digest, block = file_hash(), memoryview(bytearray(_READ_BYTES))

        def hash_span(start: int, end: int) -> str:
            digest = xxhash.xxh3_128()
            for at in range(start, end, _READ_BYTES):
                self._read_into(data := block[: end - at], at)
                file_digest.update(data)
                digest.update(data)
            return digest.hexdigest()

        # The configuration, the tokenizer and the tensor table came from this header.
        if hash_span(0, end := self._header.header_bytes) != self._header.header_digest:
            raise self.changed_error()
        for name, info in self.tensors.items():
            hash_span(end, info.start)  # The padding before the tensor.
            self.digests[name] = hash_span(info.start, end := info.start + info.num_bytes)
        return file_digest.hexdigest()

    def read(self, name: str) -> Tensor:
        """Read a tensor's bytes, and check that they are still those that `scan` hashed."""
        info = self.tensors[name]
        data = torch.empty(info.num_bytes, dtype=torch.uint8)
        self._read_into(buffer := data.numpy().data, info.start)
        if xxhash.xxh3_128_hexdigest(buffer) != self.digests[name]:
            raise self.changed_error()
        return data

    def _read_into(self, buffer: memoryview, position: int) -> None:
        while buffer:  # macOS refuses a call that asks for 2 GiB or more.
            try:
                count = os.preadv(self.file.fileno(), [buffer[: 1 << 30]], position)
            except OSError as error:
                raise self.read_error(error) from error
            if not count:
                raise self.changed_error()
            buffer, position = buffer[count:], position + count
