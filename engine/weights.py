"""Reads a checkpoint's tensors, one at a time."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.common.checkpoint import weight_files
from kvrelay.common.errors import ConfigError

_SAMPLE_BYTES = 4096


class Checkpoint:
    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        self._folder = folder
        self._dtype = dtype
        self._device = device
        self._files: dict[str, tuple[Path, str]] = {}  # Where each is, and its name there.
        for path in weight_files(folder):
            try:
                with safe_open(path, framework="pt") as file:
                    names = file.keys()
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"cannot read the weights in {path}: {error}") from error
            # A checkpoint that also sees images has its language model one level down.
            self._files |= {name.replace("language_model.", "", 1): (path, name) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(
        self, name: str, *shape: int, part: tuple[slice, ...] = (), exact: bool = False
    ) -> Tensor:
        """Only `part` of it is read. An `exact` tensor is float32, whatever the model's dtype."""
        if name not in self._files:
            raise ConfigError(f"the weights in {self._folder} lack {name}")
        path, stored_name = self._files[name]
        # A file that stayed mapped would count as resident beside the packed weights.
        with safe_open(path, framework="pt") as file:
            stored = file.get_slice(stored_name)
            if (found := tuple(stored.get_shape())) != shape:
                raise ConfigError(f"{name} has the shape {found}, but config.json implies {shape}")
            tensor: Tensor = stored[part or slice(None)]
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            raise ConfigError(f"{name} is {tensor.dtype}: quantized weights are not supported")
        # A view of the part would keep the whole alive.
        dtype = torch.float32 if exact else self._dtype
        return tensor.to(self._device, dtype, copy=bool(part)).contiguous()

    def revision(self) -> str:
        """Tells checkpoints apart by the start and end of each tensor, wherever they are kept."""
        samples = {}
        for path in {path for path, _ in self._files.values()}:
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                header.pop("__metadata__", None)
                data_start = file.tell()
                for name, entry in header.items():
                    start, end = entry["data_offsets"]
                    sample = hashlib.sha256(name.encode())
                    for at in (start, max(start, end - _SAMPLE_BYTES)):
                        file.seek(data_start + at)
                        sample.update(file.read(min(_SAMPLE_BYTES, end - at)))
                    samples[name] = sample.digest()
        return hashlib.sha256(b"".join(samples[name] for name in sorted(samples))).hexdigest()[:16]
