"""Reads single values of a model's `config.json`, for the readers in `families/`.

A missing or bad value raises `ValueError`, to which `source.read_config` adds the file's path.
`read_layer_types` and `read_windows` need their key to be in `raw`: the caller must see to that.
"""

from typing import Any

RawConfig = dict[str, Any]  # A parsed `config.json`, or an object inside it.

# For each supported RoPE type, the parameters that have no default.
_REQUIRED_ROPE_KEYS = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor",),
    "proportional": (),
    "yarn": (),
}


def read_positive(raw: RawConfig, key: str, default: float | None = None) -> float:
    """Read a finite number above 0. Without a `default`, the key is required."""
    value = default if raw.get(key) is None else raw[key]
    if value is None:
        raise ValueError(f"{key} is missing")
    if type(value) not in (int, float) or not 0 < value < float("inf"):
        raise ValueError(f"{key} must be a positive number, not {value!r}")
    return float(value)


def read_count(raw: RawConfig, key: str, default: int | None = None) -> int:
    """Read a whole number above 0. Without a `default`, the key is required."""
    value = read_positive(raw, key, default)
    if value != int(value):
        raise ValueError(f"{key} must be a whole number, not {value}")
    return int(value)


def read_optional_count(raw: RawConfig, key: str) -> int:
    """Read a whole number that may also be 0, null or missing, all of which give 0."""
    return read_count(raw, key) if raw.get(key) else 0


def read_layer_types(raw: RawConfig, *allowed: str) -> list[str]:
    """Read `layer_types`, which must name one of the `allowed` types for each layer."""
    types, num_layers = list(raw["layer_types"]), read_count(raw, "num_hidden_layers")
    if len(types) != num_layers:
        raise ValueError(f"layer_types lists {len(types)} layers, not {num_layers}")
    if unknown := [name for name in types if name not in allowed]:
        raise ValueError(f"the layer type {unknown[0]!r} is not one of {', '.join(allowed)}")
    return types


def periodic_layer_types(raw: RawConfig, period: int, other_type: str) -> list[str]:
    """`layer_types`, which by default has one full-attention layer at the end of each `period`."""
    numbers = range(1, read_count(raw, "num_hidden_layers") + 1)
    pattern = [other_type if number % period else "full_attention" for number in numbers]
    return raw.get("layer_types") or pattern


def read_windows(raw: RawConfig, first_window_layer: int = 0) -> tuple[int, ...]:
    """Read each layer's sliding window in tokens, with 0 for a layer that has no window.

    `layer_types` says which layers have the window. Without that key, the layers from
    `first_window_layer` on have it.
    """
    num_layers = read_count(raw, "num_hidden_layers")
    if raw["sliding_window"] is None:
        return (0,) * num_layers
    window = read_count(raw, "sliding_window")
    if raw.get("layer_types"):
        types = read_layer_types(raw, "sliding_attention", "full_attention")
        return tuple(window if name == "sliding_attention" else 0 for name in types)
    return tuple(window if layer >= first_window_layer else 0 for layer in range(num_layers))


def read_rope(
    raw: RawConfig, head_dim: int, *, allows_partial: bool = False
) -> tuple[dict[str, Any], int]:
    """Return RoPE's parameters with their defaults, and the longest context that they allow.

    A *partial* RoPE rotates only a part of each head. The type "proportional" is always allowed to,
    and the other types only with `allows_partial`, since a family's layers must then reorder heads.
    """
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {key: value for key, value in given.items() if value is not None}
    kind = rope.setdefault("rope_type", rope.pop("type", "default"))
    if kind not in _REQUIRED_ROPE_KEYS:
        raise ValueError(f"the RoPE type {kind!r} is not one of {', '.join(_REQUIRED_ROPE_KEYS)}")
    if missing := [key for key in _REQUIRED_ROPE_KEYS[kind] if key not in rope]:
        raise ValueError(f"the RoPE type {kind!r} needs {', '.join(missing)}")
    key = "partial_rotary_factor"
    if (part := read_positive(rope, key, read_positive(raw, key, 1))) != 1:
        if not allows_partial and kind != "proportional":
            raise ValueError(f"a {key} is not supported for this model type")
        if part > 1 or int(head_dim * part) % 2 or head_dim * part < 2:
            raise ValueError(
                f"a {key} of {part} does not select whole pairs of a head's {head_dim}"
            )
        rope[key], head_dim = part, int(head_dim * part)
    outer_theta = read_positive(raw, "rope_theta", 10000.0)
    rope["rope_theta"] = read_positive(rope, "rope_theta", outer_theta)
    for name in rope.keys() & {"low_freq_factor", "high_freq_factor", "attention_factor"}:
        read_positive(rope, name)
    positions = read_count(raw, "max_position_embeddings")
    key = "original_max_position_embeddings"
    trained_positions = rope[key] = read_count(raw, key, read_count(rope, key, positions))
    rope["factor"] = read_positive(rope, "factor", positions / trained_positions)
    if kind == "longrope" and len(rope["short_factor"]) != head_dim // 2:
        raise ValueError(f"short_factor must have {head_dim // 2} entries")
    if kind == "yarn":
        return rope, max(positions, int(trained_positions * rope["factor"]))
    # Past these lengths `longrope` and `dynamic` change the frequencies of earlier tokens too,
    # which would make cached KV depend on the prompt that first computed it.
    return rope, trained_positions if kind == "longrope" else positions
