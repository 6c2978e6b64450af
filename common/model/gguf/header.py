"""Parses the header of one GGUF file: its metadata, and where each tensor is.

The `gguf` package supplies the format's constants, but its `GGUFReader` is not used. That reader
takes many seconds to parse a vocabulary, and runs without end if an array's length is corrupt.
The reader in transformers imports torch, which the router must not load.
"""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from kvrelay.common.errors import ConfigError

Metadata = dict[str, Any]

MAX_HEADER_BYTES = 128 << 20  # The largest vocabularies take about 15 MiB.
_MAX_DIMENSIONS = 4
_VERSIONS = (2, 3)
_STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class TensorInfo:
    """One entry of a file's tensor table."""

    type_name: str  # Such as "F32" or "Q4_K".
    shape: tuple[int, ...]  # In torch's order, which is the reverse of the file's.
    start: int  # From the start of the file, in bytes.
    num_bytes: int


@dataclass(frozen=True)
class GgufFile:
    """One checked file. Its tensors do not overlap, and all lie inside the file."""

    path: Path
    tensors: dict[str, TensorInfo]  # In the order of their bytes.
    header_bytes: int
    header_digest: str  # The XXH3-128 of the file's first `header_bytes` bytes.


def read_header(path: Path) -> tuple[GgufFile, Metadata]:
    """Read and check a file's header. Raise `ConfigError` if the file is truncated or corrupt."""
    try:
        with path.open("rb") as file:
            return _HeaderParser(path, file).parse()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error


class _HeaderParser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._file_bytes = os.fstat(file.fileno()).st_size
        self._position = 0
        self._digest = xxhash.xxh3_128()

    def parse(self) -> tuple[GgufFile, Metadata]:
        self._check_magic_and_version()
        num_tensors, num_keys = self._count(), self._count()
        metadata: Metadata = {}
        for _ in range(num_keys):
            if (key := self._string()) in metadata:
                raise self._corrupt(f"it has the key {key!r:.80} twice")
            metadata[key] = self._value(self._number("I"))
        entries = [self._tensor_entry() for _ in range(num_tensors)]
        tensors = self._place(entries, metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT))
        return GgufFile(self._path, tensors, self._position, self._digest.hexdigest()), metadata

    def _check_magic_and_version(self) -> None:
        if (magic := self._take(4)) != b"GGUF":
            is_pointer = magic + self._file.read(19) == b"version https://git-lfs"
            cause = "is a Git LFS pointer. Run git lfs pull" if is_pointer else "is not a GGUF file"
            raise ConfigError(f"{self._path} {cause}.")
        version = self._take(4)
        if int.from_bytes(version, "big") in _VERSIONS:
            raise ConfigError(f"{self._path} is a big-endian GGUF file, which is not supported")
        if (number := int.from_bytes(version, "little")) not in _VERSIONS:
            raise ConfigError(f"{self._path} has GGUF version {number}. Only 2 and 3 are read.")

    def _tensor_entry(self) -> tuple[str, TensorInfo]:
        """Read a tensor's entry, whose `start` still counts from the end of the padded header."""
        name, num_dimensions = self._string(), self._number("I")
        if not 1 <= num_dimensions <= _MAX_DIMENSIONS:
            raise self._corrupt(f"the tensor {name!r:.80} has {num_dimensions} dimensions")
        shape = tuple(reversed(self._numbers("Q", num_dimensions)))
        type_id, offset = self._number("I"), self._number("Q")
        if type_id not in GGML_QUANT_SIZES:
            raise ConfigError(
                f"{self._path}: the tensor {name!r:.80} has the unknown block type {type_id}. "
                "The file is corrupt, or was written by a newer llama.cpp or by a fork of it."
            )
        block_type = GGMLQuantizationType(type_id)
        block_weights, block_bytes = GGML_QUANT_SIZES[block_type]
        if 0 in shape or shape[-1] % block_weights:
            raise self._corrupt(f"the {block_type.name} tensor {name!r:.80} has the shape {shape}")
        num_bytes = math.prod(shape) // block_weights * block_bytes
        return name, TensorInfo(block_type.name, shape, offset, num_bytes)

    def _place(
        self, entries: list[tuple[str, TensorInfo]], alignment: object
    ) -> dict[str, TensorInfo]:
        """Give each tensor its place in the file. As in llama.cpp, tensors follow each other."""
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._corrupt(f"general.alignment is {alignment!r:.80}")
        end = self._position
        data_start = end + -end % alignment
        tensors: dict[str, TensorInfo] = {}
        for name, info in entries:
            start = end + -end % alignment
            if name in tensors or data_start + info.start != start:
                raise self._corrupt(f"the tensor {name!r:.80} is listed twice or is out of place")
            tensors[name] = TensorInfo(info.type_name, info.shape, start, info.num_bytes)
            end = start + info.num_bytes
        if end > self._file_bytes:
            raise ConfigError(
                f"{self._path} is truncated: it has {self._file_bytes:,} bytes, but its tensors "
                f"need {end:,}. Download it again."
            )
        return tensors

    def _value(self, value_type: int) -> Any:
        if value_type == GGUFValueType.STRING:
            return self._string()
        if value_type == GGUFValueType.ARRAY:
            item_type, count = self._number("I"), self._count()
            if item_type == GGUFValueType.STRING:
                return [self._string() for _ in range(count)]
            return list(self._numbers(self._struct_code(item_type), count))
        [value] = self._numbers(self._struct_code(value_type), 1)
        # The shortest decimal restores what config.json had: 1e-05, not 9.999999747e-06.
        return float(str(np.float32(value))) if value_type == GGUFValueType.FLOAT32 else value

    def _struct_code(self, value_type: int) -> str:
        if value_type not in _STRUCT_CODES:
            raise self._corrupt(f"a metadata value has the unknown type {value_type}")
        return _STRUCT_CODES[GGUFValueType(value_type)]

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _count(self) -> int:
        """Read the number of items in a list. Each item takes at least one byte."""
        self._check_room(count := self._number("Q"))
        return count

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(f"<{code}")))

    def _take(self, num_bytes: int) -> bytes:
        self._check_room(num_bytes)
        if len(data := self._file.read(num_bytes)) < num_bytes:
            raise ConfigError(f"{self._path} was truncated while it was being read")
        self._position += num_bytes
        self._digest.update(data)
        return data

    def _check_room(self, num_bytes: int) -> None:
        if self._position + num_bytes > MAX_HEADER_BYTES:
            raise self._corrupt(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")
        if self._position + num_bytes > self._file_bytes:
            raise ConfigError(
                f"{self._path} is truncated or corrupt: it ends inside its header, after "
                f"{self._file_bytes:,} bytes. Download it again."
            )

    def _corrupt(self, cause: str) -> ConfigError:
        return ConfigError(f"{self._path} is corrupt: {cause}. Download it again.")
