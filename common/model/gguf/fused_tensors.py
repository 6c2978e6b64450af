"""Replaces each fused tensor of a GGUF file, such as `attn_qkv`, with one entry for each matrix.

A fused tensor has one matrix's rows after another's, so each matrix is a span of the file's bytes.
"""

from collections.abc import Iterator
from dataclasses import replace

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.gguf.header import GgufFile, TensorInfo
from kvrelay.common.model.gguf.tensor_names import LAYER_TENSOR


def split_fused_tensors(file: GgufFile, config: ModelConfig) -> GgufFile:
    """Raise `ValueError` if a fused tensor does not have the rows that `config` implies."""
    kinds = config.layer_kinds
    entries = [
        entry for name, info in file.tensors.items() for entry in _split(name, info, config, kinds)
    ]
    if len(tensors := dict(entries)) < len(entries):
        raise ValueError("a tensor is stored both alone and as a part of a fused tensor")
    return replace(file, tensors=tensors)


def _split(
    name: str, info: TensorInfo, config: ModelConfig, kinds: tuple[str, ...]
) -> Iterator[tuple[str, TensorInfo]]:
    match, parts = LAYER_TENSOR.fullmatch(name), None
    if match and int(match[1]) < len(kinds):
        module, _, suffix = match[2].partition(".")
        parts = _rows_of_parts(module, config, kinds[int(match[1])])
    if not (match and parts):
        yield name, info
        return
    row_bytes, remainder = divmod(info.num_bytes, num_rows := sum(parts.values()))
    if info.shape[0] != num_rows or remainder:
        raise ValueError(
            f"{name:.80} has the shape {info.shape}, but the metadata implies {num_rows} rows"
        )
    start = info.start
    for part, rows in parts.items():
        own = TensorInfo(info.type_name, (rows, *info.shape[1:]), start, rows * row_bytes)
        yield f"blk.{match[1]}.{part}.{suffix}", own
        start += own.num_bytes


def _rows_of_parts(module: str, config: ModelConfig, layer_kind: str) -> dict[str, int] | None:
    """The rows of each matrix in `module`, or None if the module is not fused."""
    if layer_kind == "recurrent" and (shape := config.recurrent):
        return {
            "attn_qkv_gate": {"attn_qkv": shape.channels, "attn_gate": shape.width},
            "ssm_beta_alpha": {"ssm_beta": shape.heads, "ssm_alpha": shape.heads},
        }.get(module)
    if module != "attn_qkv":
        return None
    num_kv_heads, head_dim = config.head_shape(layer_kind)
    has_gates = config.family.startswith("qwen3_5")  # Each head's query is followed by its gate.
    query_rows, key_rows = config.num_heads * head_dim * (1 + has_gates), num_kv_heads * head_dim
    return {"attn_q": query_rows, "attn_k": key_rows, "attn_v": key_rows}
