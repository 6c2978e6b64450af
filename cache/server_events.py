"""Decodes the KV events of vLLM and SGLang servers, whose hashes and fields vary by release."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from kvrelay.cache.events import AllBlocksCleared, Medium

ServerHash = int | bytes  # A block's id on the server. Only its equality means anything.

# Older releases of both engines encode an event as an array: its type, then these fields.
_ARRAY_FIELDS = {
    "BlockStored": (
        *("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
        *("lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind"),
    ),
    "BlockRemoved": ("block_hashes", "medium", "group_idx"),
}
_MEDIA = {**Medium.__members__, "CPU": Medium.CPU_PINNED, "STORAGE": Medium.DISK}
# vLLM reports each cache group of a hybrid model. Only these kinds keep every block of a prefix.
_WHOLE_PREFIX_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention", "unknown")

_TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


@dataclass(frozen=True)
class ServerBlocksStored:
    """Consecutive blocks have entered a tier of a server's cache."""

    hashes: list[ServerHash]
    parent: ServerHash | None
    token_ids: list[int]  # May be empty for blocks that were copied from another tier.
    block_size: int
    medium: Medium
    cache_salt: str | None
    group: int


@dataclass(frozen=True)
class ServerBlocksRemoved:
    """Blocks have left a tier of a server's cache."""

    hashes: list[ServerHash]
    medium: Medium
    group: int


ServerEvent = ServerBlocksStored | ServerBlocksRemoved | AllBlocksCleared


class _Fields(msgspec.Struct):
    type: str
    block_hashes: list[ServerHash] = []
    parent_block_hash: ServerHash | None = None
    # With EAGLE, SGLang sends each token as a pair of ids, of which the first is used. `_to_event`
    # checks the ids' range, because msgspec corrupts its memory on a union of a constrained integer
    # and a tuple.
    token_ids: list[int | tuple[int, int]] = []
    block_size: int = 0
    medium: str | None = None
    lora_id: int | None = None
    lora_name: str | None = None
    cache_salt: str | None = None  # SGLang's.
    extra_keys: list[list[Any] | None] | None = None  # vLLM's: each block's salt and images.
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    locality: str | None = None
    ownership: str | None = None


def decode_server_batch(payload: bytes) -> list[ServerEvent]:
    """Decode a batch, without the events that no prompt of a router can match.

    Raises `ValueError` if the payload is not a batch of KV events.
    """
    try:
        events = (_to_event(_read_fields(raw)) for raw in msgspec.msgpack.decode(payload)[1])
        return [event for event in events if event]
    except (msgspec.MsgspecError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"not a batch of KV events: {error!r}") from error


def _read_fields(raw: Any) -> _Fields:
    if isinstance(raw, list):
        raw = dict(zip(("type", *_ARRAY_FIELDS.get(raw[0], ())), raw, strict=False))
    return msgspec.convert(raw, _Fields, builtin_types=[bytes])


def _to_event(fields: _Fields) -> ServerEvent | None:
    if fields.type == "AllBlocksCleared":
        return AllBlocksCleared()
    medium, group = _MEDIA.get(fields.medium or "GPU"), fields.group_idx or 0
    if not medium or fields.ownership is not None or fields.locality == "REMOTE":
        return None
    if fields.type == "BlockRemoved":
        return ServerBlocksRemoved(fields.block_hashes, medium, group)
    extra_keys = [key for keys in fields.extra_keys or () for key in keys or ()]
    is_plain_text = all(isinstance(key, str) for key in extra_keys)
    has_adapter = fields.lora_id or fields.lora_name
    keeps_prefix = fields.kv_cache_spec_kind in _WHOLE_PREFIX_KINDS
    if fields.type != "BlockStored" or has_adapter or not (is_plain_text and keeps_prefix):
        return None
    token_ids = [item if isinstance(item, int) else item[0] for item in fields.token_ids]
    return ServerBlocksStored(
        fields.block_hashes,
        fields.parent_block_hash,
        msgspec.convert(token_ids, list[_TokenId]),
        fields.block_size,
        medium,
        fields.cache_salt or next(iter(extra_keys), None),
        group,
    )
