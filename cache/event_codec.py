"""KV events as bytes: SGLang's msgpack batches."""

from collections.abc import Sequence
from typing import Any

import msgspec

from kvrelay.cache.events import AllBlocksCleared, BlockRemoved, BlockStored, KVCacheEvent, Medium
from kvrelay.cache.hashing import published_ids

# Older releases of vLLM send an event as an array, in this order.
_STORED = ("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium")
_FIELDS = {"BlockStored": _STORED, "BlockRemoved": ("block_hashes", "medium")}


def encode_batch(time_s: float, events: Sequence[KVCacheEvent], rank: int = 0) -> bytes:
    return msgspec.msgpack.encode([float(time_s), [_as_map(event) for event in events], rank])


def decode_batch(payload: bytes) -> list[KVCacheEvent]:
    """Leaves out events of a type, medium or owner that we do not know. Raises ValueError."""
    try:
        events = map(_from_map, map(_with_names, msgspec.msgpack.decode(payload)[1]))
        return [event for event in events if event]
    except (msgspec.MsgspecError, AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"not a batch of KV events: {error!r}") from error


def in_format(events: Sequence[KVCacheEvent], name: str) -> list[KVCacheEvent]:
    """The events with their ids as the format `default` or `dynamo` publishes them."""
    return [_renamed(event) if name == "dynamo" else event for event in events]


def _renamed(event: KVCacheEvent) -> KVCacheEvent:
    match event:
        case BlockStored(hashes, parent, tokens, size, medium, salt):
            if parent is not None:
                [parent] = published_ids([parent], salt, "dynamo")
            hashes = published_ids(hashes, salt, "dynamo")
            return BlockStored(hashes, parent, tokens, size, medium, salt)
        case BlockRemoved(hashes, medium, salts) if salts:
            hashes = [published_ids([each], salts.get(each), "dynamo")[0] for each in hashes]
            return BlockRemoved(hashes, medium)
    return event


def _as_map(event: KVCacheEvent) -> dict[str, Any]:
    kind = {"type": type(event).__name__}
    match event:
        case BlockStored(hashes, parent, tokens, size, medium, salt):
            fields = dict(zip(_STORED, (hashes, parent, tokens, size, None, medium), strict=True))
            return kind | fields | ({"cache_salt": salt} if salt else {})
        case BlockRemoved(hashes, medium):
            return {**kind, "block_hashes": hashes, "medium": medium}
    return kind


def _with_names(event: Any) -> Any:
    if not isinstance(event, list):
        return event
    return dict(zip(("type", *_FIELDS.get(event[0], ())), event, strict=False))


def _from_map(event: dict[str, Any]) -> KVCacheEvent | None:
    medium = Medium.__members__.get(event.get("medium") or "GPU")
    if event["type"] == "AllBlocksCleared":
        return AllBlocksCleared()
    if event["type"] not in _FIELDS or medium is None or event.get("ownership") is not None:
        return None
    hashes = msgspec.convert(event["block_hashes"], list[int])
    if event["type"] == "BlockRemoved":
        return BlockRemoved(hashes, medium)
    parent, tokens, size = (event[name] for name in _STORED[1:4])
    return BlockStored(hashes, parent, tokens, size, medium, event.get("cache_salt"))
