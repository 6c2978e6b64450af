"""Checked values of a model's `config.json`. A bad one raises `ValueError`."""

from typing import Any

# For each RoPE type, the parameters that have no default.
_ROPE_TYPES = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor",),
    "yarn": (),
}


def read_rope(raw: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """The RoPE parameters, and the positions over which they do not change."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {key: value for key, value in given.items() if value is not None}
    kind = rope.setdefault("rope_type", rope.pop("type", "default"))
    if kind not in _ROPE_TYPES:
        raise ValueError(f"the RoPE type {kind!r} is not one of {', '.join(_ROPE_TYPES)}")
    if missing := [key for key in _ROPE_TYPES[kind] if key not in rope]:
        raise ValueError(f"the RoPE type {kind!r} needs {', '.join(missing)}")
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor") or 1) != 1:
        raise ValueError("a partial_rotary_factor is not supported")
    rope["rope_theta"] = positive(rope, "rope_theta", positive(raw, "rope_theta", 10000.0))
    for name in rope.keys() & {"low_freq_factor", "high_freq_factor", "attention_factor"}:
        positive(rope, name, None)
    positions = count(raw, "max_position_embeddings")
    key = "original_max_position_embeddings"
    trained = rope[key] = count(raw, key, count(rope, key, positions))
    rope["factor"] = positive(rope, "factor", positions / trained)
    if kind == "yarn":
        return rope, max(positions, int(trained * rope["factor"]))
    # Past these lengths `longrope` and `dynamic` change the frequencies of earlier tokens too,
    # which would make cached KV depend on the prompt that first computed it.
    return rope, trained if kind == "longrope" else positions


def count(raw: dict[str, Any], key: str, default: int | None = None) -> int:
    value = positive(raw, key, default)
    if value != int(value):
        raise ValueError(f"{key} must be a whole number, not {value}")
    return int(value)


def positive(raw: dict[str, Any], key: str, default: float | None) -> float:
    value = default if raw.get(key) is None else raw[key]
    if value is None:
        raise ValueError(f"{key} is missing")
    if type(value) not in (int, float) or not 0 < value < float("inf"):
        raise ValueError(f"{key} must be a positive number, not {value!r}")
    return float(value)
