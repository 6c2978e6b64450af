"""Reads a safetensors checkpoint's `quantization_config`, and refuses what cannot be served.

A *module* is one matrix of the model, such as "model.layers.0.mlp.up_proj". A *scheme* says how a
quantized module's tensors are to be read. The tensors themselves show which modules are quantized,
so the configuration's lists of unquantized modules are not needed. Nothing is read about
activations or KV, since a checkpoint's scales for those are not applied.

`engine/quantization/checkpoints/` reads the tensors.
"""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from kvrelay.common.model.config import QuantizationConfig, WeightScheme
from kvrelay.common.model.config_values import RawConfig, read_count
from kvrelay.common.model.files import QUANTIZATION_FILES, read_json

# The schemes of modules by their names, and by patterns of their names.
_Schemes = tuple[dict[str, WeightScheme], dict[str, WeightScheme]]

_EVERY_MODULE = ""  # A pattern that matches any name.
_COMPRESSED_FORMATS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
# A compressed-tensors target may be a torch class. These patterns match each class's modules.
_PATTERNS_OF_CLASSES = {"Linear": r"(?!.*embed_tokens$)", "Embedding": r".*embed_tokens$"}


def read_quantization(raw: RawConfig, folder: Path) -> QuantizationConfig | None:
    """Read the quantization of the checkpoint in `folder`, whose `config.json` is `raw`.

    Return None if the checkpoint declares none. Raise `ValueError` if it is not supported.
    """
    place, declared = _find_declaration(raw, folder)
    if not declared:
        return None
    try:
        if not isinstance(declared, dict):
            raise ValueError(f"expected an object, not {declared!r}")
        method = _choice(declared, "quant_method", _READERS)
        by_name, by_pattern = _READERS[method](declared)
        patterns = tuple((re.compile(pattern), scheme) for pattern, scheme in by_pattern.items())
        return QuantizationConfig(method, by_name, patterns)
    except re.error as error:
        raise ValueError(f"{place}: {error.pattern!r} is not a valid pattern: {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{place}: {error}") from error


def _find_declaration(raw: RawConfig, folder: Path) -> tuple[str, Any]:
    """Return where the quantization is declared, and the declaration."""
    key = "quantization_config"
    outer, inner = raw.get(key), (raw.get("text_config") or {}).get(key)
    if outer and inner and outer != inner:
        raise ValueError(f"{key} differs from the {key} in text_config. Keep only one of them.")
    # MLX names no method. Newer versions of mlx-lm repeat "quantization" as "quantization_config".
    if (
        isinstance(of_mlx := raw.get("quantization"), dict)
        and "bits" in of_mlx
        and "quant_method" not in of_mlx
    ):
        return "quantization", of_mlx | {"quant_method": "mlx"}
    if outer or inner:
        return key, outer or inner
    for name, method in QUANTIZATION_FILES.items():
        if declared := read_json(folder / name, required=False):
            return name, {"quant_method": method} | declared
    return key, None


def _read_fp8(raw: RawConfig) -> _Schemes:
    _choice(raw, "expert_dtype", ["fp8"], "fp8")
    _choice(raw, "fmt", ["e4m3"], "e4m3")
    block = raw.get("weight_block_size")
    scheme = WeightScheme("fp8", 8, *_read_block(block)) if block else WeightScheme("fp8", 8)
    return {}, {_EVERY_MODULE: scheme}


def _read_awq(raw: RawConfig) -> _Schemes:
    # AutoAWQ's own file has other names for two keys.
    raw = {"bits": raw.get("w_bit"), "group_size": raw.get("q_group_size")} | raw
    _refuse(raw, "rotation", "adapter", "dynamic")
    for key in "version", "format", "checkpoint_format":
        _choice(raw, key, ["gemm"], "gemm")
    if raw.get("backend") == "llm-awq":
        raise ValueError("the backend 'llm-awq' is not supported")
    scheme = WeightScheme("awq", _choice(raw, "bits", [4]), _read_group_size(raw))
    return {}, {_EVERY_MODULE: scheme}


def _read_gptq(raw: RawConfig) -> _Schemes:
    by_pattern = {}
    # "dynamic" changes settings for the modules that match "+:PATTERN" or "PATTERN". The modules
    # that match "-:PATTERN" are not quantized.
    for pattern, changes in (raw.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and changes.get("bits") not in (16, 32):
            by_pattern[pattern.removeprefix("+:")] = _read_gptq_scheme(raw | changes)
    by_pattern.setdefault(_EVERY_MODULE, _read_gptq_scheme(raw))
    return {}, by_pattern


def _read_gptq_scheme(raw: RawConfig) -> WeightScheme:
    _refuse(raw, "is_marlin_format", "rotation", "adapter")
    keys = [key for key in ("checkpoint_format", "format") if raw.get(key)]
    layouts = {_choice(raw, key, ["gptq", "gptq_v2"]) for key in keys} or {"gptq"}
    if len(layouts) > 1:
        raise ValueError("checkpoint_format and format differ, so the zero points are ambiguous")
    bits, group_size = _choice(raw, "bits", [4, 8]), _read_group_size(raw)
    is_reordered = bool(raw.get("desc_act") and group_size and not raw.get("static_groups"))
    return WeightScheme(layouts.pop(), bits, group_size, has_group_indices=is_reordered)


def _read_compressed_tensors(raw: RawConfig) -> _Schemes:
    _refuse(raw, "transform_config")
    # A sparse model in the "dense" format stores its zeros like any other weights.
    if (sparse_format := (raw.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"the sparsity_config format {sparse_format!r} is not supported")
    by_target: dict[str, WeightScheme] = {}
    for name, group in (raw.get("config_groups") or {}).items():
        if not isinstance(group, dict) or not isinstance(group.get("targets"), list):
            raise ValueError(f"config_groups.{name} must be an object with a list of targets")
        if group.get("weights"):
            scheme = _read_compressed_scheme(
                group["weights"], group.get("format") or raw.get("format")
            )
            by_target |= dict.fromkeys(group["targets"], scheme)
    # compressed-tensors prefers a name to a pattern and a pattern to a class, and sorts patterns.
    patterns = sorted(target for target in by_target if target.startswith("re:"))
    by_pattern = {target.removeprefix("re:"): by_target.pop(target) for target in patterns}
    for name, pattern in _PATTERNS_OF_CLASSES.items():
        if name in by_target:
            by_pattern[pattern] = by_target.pop(name)
    return by_target, by_pattern


def _read_compressed_scheme(weights: RawConfig, format: object) -> WeightScheme:
    # Under "mixed-precision", a config group need not name its format. The reader tells packed
    # weights from unpacked ones by the tensors' names.
    _choice({"format": format}, "format", [*_COMPRESSED_FORMATS, "mixed-precision"])
    is_float = _choice(weights, "type", ["int", "float"], "int") == "float"
    bits = _choice(weights, "num_bits", [8] if is_float else [4, 8], 8)
    implied = "group" if (weights.get("group_size") or 0) > 0 else "channel"
    strategy = _choice(weights, "strategy", ["tensor", "channel", "group", "block"], implied)
    _refuse(weights, "dynamic")
    group_size, block_rows = None, 1
    if strategy == "group":
        group_size = read_count(weights, "group_size")
    elif strategy == "block":
        group_size, block_rows = _read_block(weights.get("block_structure"))
    is_symmetric = _choice(weights, "symmetric", [True] if is_float else [True, False], True)
    if is_float:
        return WeightScheme("fp8", bits, group_size, block_rows)
    return WeightScheme(
        "compressed-integers",
        bits,
        group_size,
        block_rows,
        has_zero_points=not is_symmetric,
        has_group_indices=weights.get("actorder") in ("group", "dynamic", True),
    )


def _read_mlx(raw: RawConfig) -> _Schemes:
    # A checkpoint of mixed precision has an object under the name of each module that differs.
    by_name = {name: _read_mlx_scheme(own) for name, own in raw.items() if isinstance(own, dict)}
    return by_name, {_EVERY_MODULE: _read_mlx_scheme(raw)}


def _read_mlx_scheme(raw: RawConfig) -> WeightScheme:
    _choice(raw, "mode", ["affine"], "affine")
    bits, group_size = (
        _choice(raw, "bits", [4, 8], 4),
        _choice(raw, "group_size", [32, 64, 128], 64),
    )
    return WeightScheme("mlx", bits, group_size)


def _read_group_size(raw: RawConfig) -> int | None:
    return None if raw.get("group_size") == -1 else read_count(raw, "group_size")


def _read_block(block: object) -> tuple[int, int]:
    """Read a block size, which is [rows, inputs]. Return the inputs, and then the rows."""
    match block:
        case [int(rows), int(inputs)] if rows > 0 and inputs > 0:
            return inputs, rows
    raise ValueError(f"a block size must be two positive whole numbers, not {block!r}")


def _choice(raw: RawConfig, key: str, supported: Collection[Any], default: object = None) -> Any:
    """Read a value that must be one of `supported`. Strings are case-insensitive."""
    value = default if raw.get(key) is None else raw[key]
    if value is None:
        raise ValueError(f"{key} is missing")
    for choice in supported:
        if choice == (value.lower() if isinstance(value, str) else value):
            return choice
    names = ", ".join(map(str, supported))
    raise ValueError(f"{key} {value!r} is not supported, only {names}")


def _refuse(raw: RawConfig, *keys: str) -> None:
    for key in keys:
        if raw.get(key):
            raise ValueError(f"{key} is not supported")


# By the `quant_method` in the configuration.
_READERS: dict[str, Callable[[RawConfig], _Schemes]] = {
    "compressed-tensors": _read_compressed_tensors,
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "mlx": _read_mlx,
    "mxfp4": lambda _: ({}, {}),  # Only stacks of experts are MXFP4, and they have one layout.
}
