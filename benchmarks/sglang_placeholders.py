"""Lets SGLang start without its GPU kernels and its image libraries. See `other_engines.py`.

SGLang imports these modules at start-up, but calls none of them to serve a text model on a CPU with
torch's own attention and sampling, except for the hash of seeded sampling, which `_seeded_noise`
replaces. This file runs in SGLang's environment, not in kvrelay's.
"""

import sys
import traceback
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from unittest import mock

_PACKAGES = ("sgl_kernel", "torchvision")
_IMAGE_MODULE = "sglang.srt.multimodal.exact_gpu_image_preprocess"
_HASH_MODULE = "sglang.kernels.ops.sampling.murmur_hash"


class _Placeholder(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.MagicMock(name=f"{self.__name__}.{name}")


class _Importer:
    """Gives placeholders to SGLang alone, so that transformers still finds torchvision missing."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _PACKAGES:
            return None
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        importer = next((file for file in files if "importlib" not in file), "")
        if "." in name or "/sglang/" in importer:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Placeholder(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def _seeded_noise(seeds: Any, positions: Any, columns: Any) -> Any:
    """For each row, a 32-bit number for each column that depends on the row's seed and position."""
    import torch

    rows = zip(seeds.tolist(), positions.tolist(), strict=True)
    generators = (torch.Generator().manual_seed(hash(row)) for row in rows)
    return torch.stack([torch.randint(2**32, columns.shape, generator=g) for g in generators])


def install() -> None:
    sys.meta_path.append(_Importer())
    sys.modules[_IMAGE_MODULE] = _Placeholder(_IMAGE_MODULE)
    sys.modules[_HASH_MODULE] = hashing = _Placeholder(_HASH_MODULE)
    vars(hashing)["murmur_hash32"] = _seeded_noise
