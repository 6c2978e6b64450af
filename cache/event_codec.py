"""Encodes and decodes batches of KV events, in SGLang's msgpack format."""

from collections.abc import Sequence
from typing import Any

import msgspec

from kvrelay.cache.events import AllBlocksCleared, BlockRemoved, BlockStored, KVCacheEvent, Medium
from kvrelay.cache.hashing import published_ids

# The keys of a `BlockStored` map, in the order in which SGLang writes them.
_STORED_FIELDS = (
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
)


def encode_batch(time_s: float, events: Sequence[KVCacheEvent], rank: int = 0) -> bytes:
    """Encode `[time, events, data-parallel rank]`, with each event as a map."""
    return msgspec.msgpack.encode([float(time_s), [_as_map(event) for event in events], rank])


def decode_batch(payload: bytes) -> list[KVCacheEvent]:
    """Decode a batch of KV events. Raises `ValueError` if the payload is not one.

    Leaves out events of an unknown type or medium, and stores and removals that set `ownership`.
    """
    try:
        events = map(_from_map, msgspec.msgpack.decode(payload)[1])
        return [event for event in events if event]
    except (msgspec.MsgspecError, AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"not a batch of KV events: {error!r}") from error


def in_format(events: Sequence[KVCacheEvent], name: str) -> list[KVCacheEvent]:
    """The events with the block hashes of the id format `name`: "default" or "dynamo"."""
    return [_with_dynamo_ids(event) if name == "dynamo" else event for event in events]


def _with_dynamo_ids(event: KVCacheEvent) -> KVCacheEvent:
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
            fields = dict(
                zip(_STORED_FIELDS, (hashes, parent, tokens, size, None, medium), strict=True)
            )
            return kind | fields | ({"cache_salt": salt} if salt else {})
        case BlockRemoved(hashes, medium):
            return {**kind, "block_hashes": hashes, "medium": medium}
    return kind


def _from_map(event: dict[str, Any]) -> KVCacheEvent | None:
    medium = Medium.__members__.get(event.get("medium") or "GPU")
    if event["type"] == "AllBlocksCleared":
        return AllBlocksCleared()
    is_known_type = event["type"] in ("BlockStored", "BlockRemoved")
    if not is_known_type or medium is None or event.get("ownership") is not None:
        return None
    hashes = msgspec.convert(event["block_hashes"], list[int])
    if event["type"] == "BlockRemoved":
        return BlockRemoved(hashes, medium)
    parent, tokens, size = (event[name] for name in _STORED_FIELDS[1:4])
    return BlockStored(hashes, parent, tokens, size, medium, event.get("cache_salt"))
