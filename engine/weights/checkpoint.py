"""Reads a checkpoint's tensors, and names the checkpoint by the bytes that were really read."""

import contextlib
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from io import BufferedReader
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.files import weight_files
from kvrelay.storage.weights_revision import file_hash, files_revision

_BLOCK_BYTES = 1 << 18  # A block stays in the CPU's cache while it is hashed twice.
_FILES_AT_ONCE = 4


class Checkpoint:
    """A folder's safetensors files, opened and hashed once. Call `close` after the last `read`.

    Each tensor is copied into this process's memory, and must still have the hash that it had
    when the files were opened. So the revisions describe exactly the weights that were loaded.
    """

    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        self._folder = folder
        self._dtype = dtype
        self._device = device
        self._files = [_WeightFile(path) for path in weight_files(folder)]
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            file_digests = list(pool.map(_WeightFile.scan, self._files))
        # A checkpoint that also sees images has its language model one level down.
        self._tensors = {
            name.replace("language_model.", "", 1): (file, name)
            for file in self._files
            for name in file.tensors
        }
        described = [(name, astuple(file.tensors[name])) for file, name in self._tensors.values()]
        # Workers compare this revision. It is the same however the tensors are split into files.
        self.revision = hashlib.sha256(json.dumps(sorted(described)).encode()).hexdigest()[:16]
        self.files_revision = files_revision(file_digests)  # For the keys of stored pages.

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(
        self, name: str, *shape: int, part: tuple[slice, ...] = (), exact: bool = False
    ) -> Tensor:
        """Only `part` of it is kept. An `exact` tensor is float32, whatever the model's dtype."""
        if name not in self._tensors:
            raise ConfigError(f"the weights in {self._folder} lack {name}")
        file, stored_name = self._tensors[name]
        if (found := file.tensors[stored_name].shape) != shape:
            raise ConfigError(f"{name} has the shape {found}, but config.json implies {shape}")
        tensor = file.read(stored_name)[part]
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            raise ConfigError(f"{name} is {tensor.dtype}: quantized weights are not supported")
        # A view of the part would keep the whole alive.
        dtype = torch.float32 if exact else self._dtype
        return tensor.to(self._device, dtype, copy=bool(part)).contiguous()

    def close(self) -> None:
        """Lets go of the files. Raises if the loaded tensors may come from two checkpoints."""
        # Shards are replaced one by one, so some may have been opened old and others new.
        is_sharded = len(self._files) > 1
        changed = [f for f in self._files if f.was_written() or (is_sharded and f.was_replaced())]
        for file in self._files:
            file.close()
        if changed:
            raise _changed(changed[0].path)


@dataclass(frozen=True)
class _StoredTensor:
    dtype: str
    shape: tuple[int, ...]
    digest: str


class _WeightFile:
    """One open safetensors file. Renaming another file over its path does not affect it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, _StoredTensor] = {}  # Filled by `scan`.
        self._handles = contextlib.ExitStack()
        try:
            self._file = self._handles.enter_context(path.open("rb"))
            self._opened = os.fstat(self._file.fileno())
            # A mapped file would let a later write to it change the live model.
            reader = safe_open(f"/dev/fd/{self._file.fileno()}", framework="pt", backend="pread")
            self._reader = self._handles.enter_context(reader)
        except (OSError, SafetensorError) as error:
            self.close()
            raise ConfigError(f"cannot read the weights in {path}: {error}") from error

    def scan(self) -> str:
        """Hashes each tensor in one pass over the file. Returns the digest of the whole file."""
        try:
            self._file.seek(0)
            return self._scan(self._file)
        except OSError as error:
            raise ConfigError(f"cannot read the weights in {self.path}: {error}") from error
        except (EOFError, LookupError, ValueError) as error:  # It was valid when it was opened.
            raise _changed(self.path) from error

    def read(self, name: str) -> Tensor:
        try:
            tensor: Tensor = self._reader.get_tensor(name)
            dtype = self._reader.get_slice(name).get_dtype()
        except (OSError, SafetensorError) as error:
            if self.was_written():
                raise _changed(self.path) from error
            raise ConfigError(f"cannot read the weights in {self.path}: {error}") from error
        digest = xxhash.xxh3_128_hexdigest(tensor.flatten().view(torch.uint8).numpy().data)
        if _StoredTensor(dtype, tuple(tensor.shape), digest) != self.tensors[name]:
            raise _changed(self.path)
        return tensor

    def was_written(self) -> bool:
        now = os.fstat(self._file.fileno())
        return (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns)

    def was_replaced(self) -> bool:
        try:
            return not os.path.samestat(self._opened, self.path.stat())
        except OSError:
            return True

    def close(self) -> None:
        self._handles.close()

    def _scan(self, file: BufferedReader) -> str:
        whole, block = file_hash(), memoryview(bytearray(_BLOCK_BYTES))
        whole.update(length := file.read(8))
        whole.update(text := file.read(min(int.from_bytes(length, "little"), self._opened.st_size)))
        header = json.loads(text)
        header.pop("__metadata__", None)
        # safetensors has checked that the tensors fill the rest of the file, without gaps.
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            (start, end), own = entry["data_offsets"], xxhash.xxh3_128()
            for at in range(start, end, _BLOCK_BYTES):
                if file.readinto(data := block[: end - at]) < len(data):
                    raise EOFError
                whole.update(data)
                own.update(data)
            shape = tuple(entry["shape"])
            self.tensors[name] = _StoredTensor(entry["dtype"], shape, own.hexdigest())
        return whole.hexdigest()


def _changed(path: Path) -> ConfigError:
    return ConfigError(
        f"{path} changed while it was being loaded. Start again when the new weights are complete."
    )
