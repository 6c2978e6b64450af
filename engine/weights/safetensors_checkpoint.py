"""Reads tensors from a model's safetensors files, and hashes the weights to identify them.

A *revision* here is a hash of the weights. It is unrelated to a Hugging Face revision.
"""

import contextlib
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from io import BufferedReader
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import QuantizationConfig
from kvrelay.common.model.files import weight_files
from kvrelay.engine.quantization.checkpoints import mxfp4
from kvrelay.engine.quantization.checkpoints.registry import QuantizedModules
from kvrelay.engine.quantization.matrix import Matrix, QuantizedMatrix, to_dense
from kvrelay.engine.weights.watched_file import WatchedFile, close_unchanged
from kvrelay.storage.weights_revision import file_hash, files_revision

# The size of one read, whose bytes stay in the CPU's cache while they are hashed twice: for the
# file and for the tensor.
_READ_BYTES = 1 << 18
_FILES_AT_ONCE = 4


class SafetensorsCheckpoint:
    """A folder's safetensors files, opened and hashed once. Call `close` after the last `read`.

    Each tensor is copied into this process's memory, and must still have the hash that it had
    when the files were opened. So the revisions describe exactly the weights that were loaded.
    """

    def __init__(
        self,
        folder: Path,
        dtype: torch.dtype,
        device: torch.device,
        quantization: QuantizationConfig | None = None,
    ) -> None:
        self._folder = folder
        self._dtype = dtype
        self._device = device
        self._files = [_WeightFile(path) for path in weight_files(folder)]
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            file_digests = list(pool.map(_WeightFile.scan, self._files))
        # A multimodal checkpoint has the language model's tensors under "language_model.".
        self._tensors = {
            name.replace("language_model.", "", 1): (file, name)
            for file in self._files
            for name in file.tensors
        }
        self._quantized = QuantizedModules(quantization, self._tensors, self._read_stored)
        self.quantization = self._quantized.method
        described = [(name, astuple(file.tensors[name])) for file, name in self._tensors.values()]
        # Workers compare `revision` before they exchange KV. It hashes the tensors, so it is the
        # same however they are split into files. `files_revision` hashes the files, and goes into
        # the keys of pages in the storage tier.
        revision = hashlib.sha256(json.dumps(sorted(described)).encode()).hexdigest()[:16]
        self.revision = self._quantized.revision_with_schemes(revision)
        self.files_revision = self._quantized.revision_with_schemes(files_revision(file_digests))

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or name in self._quantized or f"{name}_blocks" in self._tensors

    def read(
        self, name: str, *shape: int, part: tuple[slice, ...] = (), as_float32: bool = False
    ) -> Tensor:
        """Read the tensor `name`, which must have this `shape`, and return only its `part`.

        The result is on the model's device, and has the model's dtype unless `as_float32` is set.
        A quantized tensor is dequantized.
        """
        dtype = torch.float32 if as_float32 else self._dtype
        if len(shape) == 2 and (matrix := self.read_quantized(name, *shape)):
            tensor = to_dense(matrix, dtype, self._device)
        else:
            tensor = self._read_unquantized(name, shape)
        # A part is copied, because a view of it would keep the whole tensor in memory.
        return tensor[part].to(self._device, dtype, copy=bool(part)).contiguous()

    def read_quantized(self, name: str, outputs: int, inputs: int) -> QuantizedMatrix | None:
        return self._quantized.read(name, outputs, inputs) if name in self._quantized else None

    def read_stack(
        self, name: str, count: int, outputs: int, inputs: int, *, transposed: bool = False
    ) -> list[Matrix]:
        if f"{name}_blocks" in self._tensors:
            stored = self._read_stored(f"{name}_blocks"), self._read_stored(f"{name}_scales")
            return [*mxfp4.stack_matrices(name, (count, outputs, inputs), *stored)]
        if name in self._quantized:
            shape = count, outputs, inputs
            return [*self._quantized.read_stack(name, *shape, transposed=transposed)]
        if transposed:
            return [*self._read_unquantized(name, (count, inputs, outputs)).mT]
        return [*self._read_unquantized(name, (count, outputs, inputs))]

    def close(self) -> None:
        """Close the files. Raise if the loaded tensors may come from two checkpoints."""
        close_unchanged(self._files)

    def _read_unquantized(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._read_stored(name)
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            raise ConfigError(
                f"{name} is {tensor.dtype}: quantized weights need their scales, and a "
                "quantization_config in config.json"
            )
        if (found := tuple(tensor.shape)) != shape:
            raise ConfigError(f"{name} has the shape {found}, but config.json implies {shape}")
        return tensor

    def _read_stored(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise ConfigError(f"the weights in {self._folder} lack {name}")
        file, stored_name = self._tensors[name]
        return file.read(stored_name)


@dataclass(frozen=True)
class _StoredTensor:
    """What `_WeightFile.scan` found of one tensor. These fields are hashed into the revision."""

    dtype: str
    shape: tuple[int, ...]
    digest: str


class _WeightFile(WatchedFile):
    """One open safetensors file, and the hashes of its tensors."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.tensors: dict[str, _StoredTensor] = {}  # Filled by `scan`.
        self._handles = contextlib.ExitStack()
        self._handles.enter_context(self.file)
        try:
            # With mmap in place of pread, a later write to the file would change the live model.
            reader = safe_open(f"/dev/fd/{self.file.fileno()}", framework="pt", backend="pread")
            self._reader = self._handles.enter_context(reader)
        except (OSError, SafetensorError) as error:
            self.close()
            raise self.read_error(error) from error

    def scan(self) -> str:
        """Hash each tensor in one pass over the file. Return the digest of the whole file."""
        try:
            self.file.seek(0)
            return self._scan(self.file)
        except OSError as error:
            raise self.read_error(error) from error
        except (EOFError, LookupError, ValueError) as error:  # The file was valid when opened.
            raise self.changed_error() from error

    def read(self, name: str) -> Tensor:
        """Read a tensor, and check that its bytes are still those that `scan` hashed."""
        try:
            tensor: Tensor = self._reader.get_tensor(name)
            dtype = self._reader.get_slice(name).get_dtype()
        except (OSError, SafetensorError) as error:
            if self.was_written():
                raise self.changed_error() from error
            raise self.read_error(error) from error
        digest = xxhash.xxh3_128_hexdigest(tensor.flatten().view(torch.uint8).numpy().data)
        if _StoredTensor(dtype, tuple(tensor.shape), digest) != self.tensors[name]:
            raise self.changed_error()
        return tensor

    def close(self) -> None:
        self._handles.close()

    def _scan(self, file: BufferedReader) -> str:
        file_digest, block = file_hash(), memoryview(bytearray(_READ_BYTES))
        file_digest.update(length := file.read(8))
        file_digest.update(
            header_json := file.read(
                min(int.from_bytes(length, "little"), self.when_opened.st_size)
            )
        )
        header = json.loads(header_json)
        header.pop("__metadata__", None)
        # safetensors has checked that the tensors fill the rest of the file, without gaps.
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            (start, end), tensor_digest = entry["data_offsets"], xxhash.xxh3_128()
            for at in range(start, end, _READ_BYTES):
                if file.readinto(data := block[: end - at]) < len(data):
                    raise EOFError
                file_digest.update(data)
                tensor_digest.update(data)
            shape = tuple(entry["shape"])
            self.tensors[name] = _StoredTensor(entry["dtype"], shape, tensor_digest.hexdigest())
        return file_digest.hexdigest()
