"""Declares the C++ kernels' functions and structs for ctypes. Keep it in step with `csrc/`."""

import ctypes
from ctypes import c_float, c_int64, c_void_p
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.engine.kernels.base import AttentionInputs

# In the order of `Dtype` in simd.h.
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int8]


class KernelCaller(Protocol):
    """What a call to a kernel needs. A recording replaces `library`, so read it for each call."""

    library: ctypes.CDLL
    threads: int  # The address of the C++ `ThreadPool`.


def _fields(pointers: str, integers: str, floats: str = "") -> list[tuple[str, Any]]:
    """Declare a struct of pointers, then int64s, then floats, from names separated by spaces."""
    groups = (pointers, c_void_p), (integers, c_int64), (floats, c_float)
    return [(name, kind) for names, kind in groups for name in names.split()]


class PackedWeightsArgs(ctypes.Structure):
    """Mirrors `PackedWeights` in linear.cpp."""

    _fields_ = _fields("panels bias", "dtype inputs outputs")


class PackedMatrixArgs(ctypes.Structure):
    """Mirrors `PackedMatrix` in quantized/matrix.h."""

    _fields_ = _fields("strips", "format outputs blocks block_runs block_bytes")


class QuantizedWeightsArgs(ctypes.Structure):
    """Mirrors `QuantizedWeights` in quantized/product.cpp."""

    _fields_ = _fields("matrices bias", "num_matrices outputs")


class PagedBatchArgs(ctypes.Structure):
    """Mirrors `PagedBatch` in pages.h."""

    _fields_ = _fields(
        "pool query_starts lengths page_tables cos sin",
        "dtype sequences max_pages layers heads kv_heads head_dim page_size",
    )


class HotSlotsArgs(ctypes.Structure):
    """Mirrors `HotSlots` in select.cpp."""

    _fields_ = _fields(
        "host device sources slots num_slots unfinished table_rows resident used counts",
        "lines max_units max_slots table_width stride_bytes unit_bytes clock",
    )


class RecurrentBatchArgs(ctypes.Structure):
    """Mirrors `RecurrentBatch` in recurrent/scan.h."""

    _fields_ = _fields("pool query_starts sources targets", "sequences page_items layer_items")


_RECURRENT_SHAPE = "heads head_dim groups state_size num_taps"  # `RecurrentShape` in scan.h.


class MambaWeightsArgs(ctypes.Structure):
    """Mirrors `MambaWeights` in recurrent/mamba.cpp."""

    _fields_ = _fields("taps tap_bias step_bias rates skips", _RECURRENT_SHAPE, "min_step max_step")


class DeltaNetWeightsArgs(ctypes.Structure):
    """Mirrors `DeltaNetWeights` in recurrent/delta_net.cpp."""

    _fields_ = _fields(
        "taps step_bias rates norm_weight", f"{_RECURRENT_SHAPE} has_interleaved_groups", "norm_eps"
    )


class ExpertMatrixArgs(ctypes.Structure):
    """Mirrors `ExpertMatrix` in experts/experts.cpp."""

    _fields_ = _fields("weights", "is_quantized inputs first_input")


class RoutingArgs(ctypes.Structure):
    """Mirrors `Routing` in experts/routing.h."""

    _fields_ = _fields(
        "choice_bias expert_scales",
        "count per_token groups groups_per_token is_sigmoid normalize",
        "scale",
    )


class ExpertsArgs(ctypes.Structure):
    """Mirrors `Experts` in experts/experts.cpp."""

    _fields_ = _fields(
        "routing gate_ups downs",
        "first_own num_own hidden_size width activation",
        "swiglu_alpha swiglu_limit",
    )


def optional_pointer(x: Tensor | None) -> int | None:
    return None if x is None else float32_pointer(x)


def float32_pointer(x: Tensor) -> int:
    if x.dtype is not torch.float32 or not x.is_contiguous():
        raise ValueError("the CPU kernels take contiguous float32 tensors")
    return x.data_ptr()


def int64_pointer(x: Tensor) -> int:
    if x.dtype is not torch.int64 or not x.is_contiguous():
        raise ValueError("the sparse CPU kernels take contiguous int64 indices")
    return x.data_ptr()


def paged_batch(inputs: AttentionInputs) -> PagedBatchArgs:
    """Build the C struct for `inputs`. It points into their tensors, so keep `inputs` alive."""
    group = inputs.group
    return PagedBatchArgs(
        inputs.pool.data_ptr(),
        inputs.query_starts.data_ptr(),
        inputs.lengths.data_ptr(),
        inputs.page_tables.data_ptr(),
        float32_pointer(inputs.cos),
        float32_pointer(inputs.sin),
        DTYPES.index(inputs.pool.dtype),
        *inputs.page_tables.shape,
        group.num_layers,
        inputs.num_heads,
        group.num_kv_heads,
        group.head_dim,
        group.page_size,
    )


# For each function, the type of its result and then those of its arguments.
_SIGNATURES: dict[str, list[Any]] = {
    "kv_start_threads": [c_void_p, c_int64],
    "kv_stop_threads": [None, c_void_p],
    "kv_use_threads": [None, c_void_p, c_int64, c_void_p],
    "kv_current_cpu": [c_int64],
    "kv_panel_columns": [c_int64],
    "kv_linear": [None, c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_void_p],
    "kv_strip_outputs": [c_int64],
    "kv_pack_blocks": [None, c_void_p, c_int64, c_int64, c_void_p],
    "kv_dequantize_rows": [None, c_void_p, c_void_p, c_void_p, c_int64, c_void_p],
    "kv_quantized_linear": [None, c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_void_p],
    "kv_rms_norm": [None, c_void_p, c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_float],
    "kv_norm_heads": [None, *[c_void_p] * 3, *[c_int64] * 4, c_float],
    "kv_silu_mul": [None, c_void_p, c_void_p, c_void_p, c_int64, c_int64],
    "kv_gelu_mul": [None, c_void_p, c_void_p, c_void_p, c_int64, c_int64],
    "kv_sigmoid_mul": [None, *[c_void_p] * 4, *[c_int64] * 3],
    "kv_take_columns": [None, *[c_void_p] * 4, *[c_int64] * 3],
    "kv_experts": [None, *[c_void_p] * 4, c_int64, c_void_p, c_void_p],
    "kv_mamba": [None, c_void_p, c_void_p, c_int64, *[c_void_p] * 3],
    "kv_delta_net": [None, c_void_p, c_void_p, c_int64, *[c_void_p] * 4],
    "kv_store": [None, c_void_p, c_void_p, c_int64, c_void_p],
    "kv_attend": [None, c_void_p, c_void_p, c_int64, c_int64, *[c_void_p] * 3],
    "kv_sample": [None, *[c_void_p] * 5, c_int64, c_int64],
    "kv_replay": [None, c_void_p, c_int64],
    "kv_score_pages": [None, *[c_void_p] * 4, *[c_int64] * 2],
    "kv_top": [None, *[c_void_p] * 4, *[c_int64] * 3],
    "kv_swap_in": [None, *[c_void_p] * 4, c_int64],
    "kv_score_tokens": [None, *[c_void_p] * 8, *[c_int64] * 5],
    "kv_attend_tokens": [None, *[c_void_p] * 5, *[c_int64] * 6],
}


def load_library(path: Path) -> ctypes.CDLL:
    """Load a built library, and declare its functions. A call to one releases the GIL."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise ConfigError(f"{error}. Delete that file to have it built again.") from error
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
