"""Makes copies of any model with other weights: weights that work, or weights that are broken.

One weight file is copied and changed, and the model's other files are linked. "truncated" cuts that
file in half. "retrained" flips some signs in its normalization layers, and "nan" fills those layers
with NaN. Every format stores those layers as plain floats, even in a quantized model.
"""

import json
import shutil
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.files import weight_files
from kvrelay.common.model.source import ModelSource

Change = Literal["retrained", "truncated", "nan"]


class _Vector(NamedTuple):
    """Where a vector of little-endian floats lies in its file."""

    start: int
    num_bytes: int
    length: int


def changed_copy(source: ModelSource, change: Change, folder: Path) -> Path:
    """Make the copy in a new `folder`, and return the path by which the copy is served."""
    if source.gguf:
        files = [file.path for file in source.gguf.files]
        norms = {
            file.path: [
                _Vector(info.start, info.num_bytes, info.shape[0])
                for name, info in file.tensors.items()
                if name.endswith("norm.weight") and len(info.shape) == 1
            ]
            for file in source.gguf.files
        }
    else:
        files = list(source.folder.iterdir())
        norms = {path: _safetensors_norms(path) for path in weight_files(source.folder)}
    original = max(norms, key=lambda path: len(norms[path]))
    copy = folder / original.name
    try:
        folder.mkdir()
        for path in set(files) - {original}:
            (folder / path.name).symlink_to(path.resolve())
        shutil.copyfile(original, copy)
        if change == "truncated":
            with copy.open("r+b") as file:
                file.truncate(original.stat().st_size // 2)
        else:
            _change_norms(copy, norms[original], to_nan=change == "nan")
    except OSError as error:
        raise ConfigError(f"cannot copy {original} to {folder}: {error.strerror}") from error
    return folder / source.path.name if source.gguf else folder


def _change_norms(path: Path, norms: list[_Vector], *, to_nan: bool) -> None:
    data = np.memmap(path, np.uint8, "r+")
    for start, num_bytes, length in norms:
        floats = data[start : start + num_bytes].reshape(length, -1)
        if to_nan:
            floats[:] = 0xFF
        else:
            floats[::4, -1] ^= 0x80  # Change the sign of every fourth weight.
    data.flush()


def _safetensors_norms(path: Path) -> list[_Vector]:
    """Find the norm weights in the file's JSON header. The safetensors API gives no offsets."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    return [
        _Vector(data_start + start, stop - start, entry["shape"][0])
        for name, entry in header.items()
        if name.endswith("norm.weight") and len(entry["shape"]) == 1
        for start, stop in [entry["data_offsets"]]
    ]
