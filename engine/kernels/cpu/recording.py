"""Records the calls that Python makes to the C++ kernels, so that one call can repeat them all.

A recording is to a CPU what a CUDA graph is to a GPU. `runner/cpu_replay.py` makes and replays
the recordings.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvrelay.engine.kernels.cpu.kernels import CpuKernels

# The kernels that csrc/replay.cpp can call, in its order.
_KERNELS = (
    *("kv_linear", "kv_quantized_linear", "kv_rms_norm", "kv_norm_heads"),
    *("kv_silu_mul", "kv_gelu_mul", "kv_store", "kv_attend"),
    *("kv_sigmoid_mul", "kv_take_columns", "kv_experts", "kv_delta_net"),
)
_MAX_ARGUMENTS = 8
_CALL = struct.Struct("q" + "8s" * _MAX_ARGUMENTS)  # Mirrors `RecordedCall` in replay.cpp.
_ALLOCATIONS = (torch.empty, torch.empty_like)
# The torch functions that read only a tensor's metadata, so a replay can skip them.
_QUERIES = (Tensor.data_ptr, Tensor.is_contiguous, Tensor.shape.__get__, Tensor.dtype.__get__)  # type: ignore[attr-defined]


class Recording:
    """The kernel calls of one run of a function, with the tensors that the function allocated."""

    def __init__(self, kernels: CpuKernels, function: Callable[[], Tensor]) -> None:
        """Run `function`, and record it. Its result is `output`."""
        self._library = kernels.library
        recorder = _Recorder(self._library)
        kernels.library = cast(ctypes.CDLL, _RecordingLibrary(recorder))
        try:
            with recorder:
                self.output = function()
        finally:
            kernels.library = self._library
        # False if the function also computed with torch, or with a kernel that cannot be replayed.
        self.is_complete = recorder.is_complete
        # The calls hold raw addresses, so the tensors must stay allocated.
        self._tensors, self._num_calls = recorder.tensors, len(recorder.calls)
        self._calls = b"".join(recorder.calls)

    def replay(self) -> None:
        """Repeat the calls, on the same addresses. This overwrites `output`."""
        assert self.is_complete
        self._library.kv_replay(self._calls, self._num_calls)


class _Recorder(TorchFunctionMode):
    """Logs kernel calls and allocations. Any other torch work makes the recording incomplete."""

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__()
        self._library = library
        self.calls: list[bytes] = []
        self.tensors: list[Tensor] = []
        self.is_complete = True

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in _ALLOCATIONS:
            self.tensors.append(result)
        elif func not in _QUERIES:
            self.is_complete = False
        return result

    def call_kernel(self, name: str, *arguments: Any) -> Any:
        kernel = getattr(self._library, name)
        if name in _KERNELS:
            encoded = [bytes(kind(x)) for kind, x in zip(kernel.argtypes, arguments, strict=True)]
            padding = [b""] * (_MAX_ARGUMENTS - len(encoded))
            self.calls.append(_CALL.pack(_KERNELS.index(name), *encoded, *padding))
        else:
            self.is_complete = False
        return kernel(*arguments)


class _RecordingLibrary:
    """Takes the library's place during a recording, and passes each call to the recorder."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments: self._recorder.call_kernel(name, *arguments)
