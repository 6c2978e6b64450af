"""Page hashes. They equal SGLang's, so that any consumer of its KV events can read ours."""

import hashlib
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

# A token id. With bigram keys, as SGLang uses for EAGLE, a pair of neighbouring ids.
KeyItem = int | tuple[int, int]


def root_digest(cache_salt: str | None) -> bytes:
    """The digest from which a sequence's first page is chained."""
    if not cache_salt:
        return b""
    return hashlib.sha256(b"sglang-cache-salt-v1\0" + cache_salt.encode()).digest()


def page_digests(key: Sequence[KeyItem], page_size: int, previous: bytes) -> list[bytes]:
    """One SHA-256 digest for each page of `key`, a short last page included.

    Each digest covers the one before it, starting with `previous`, and so covers its whole prefix.
    """
    digests = []
    for start in range(0, len(key), page_size):
        previous = hashlib.sha256(previous + _encode(key[start : start + page_size])).digest()
        digests.append(previous)
    return digests


def block_hash(digest: bytes) -> int:
    """The 64-bit id of a page in KV events. Chaining always uses the whole digest."""
    return int.from_bytes(digest[:8], "big", signed=True)


def published_ids(hashes: list[int], cache_salt: str | None, id_format: str) -> list[int]:
    """The block hashes as KV events carry them. The format `dynamo` rehashes salted pages."""
    if id_format != "dynamo" or not cache_salt:
        return hashes
    salt = cache_salt.encode()
    namespace = b"sglang-kv-event-namespace-v1\0\1" + struct.pack("<Q", len(salt)) + salt
    seed = hashlib.sha256(namespace).digest()
    return [block_hash(hashlib.sha256(seed + struct.pack(">q", each)).digest()) for each in hashes]


def _encode(page: Sequence[Any]) -> bytes:
    ids = list(chain.from_iterable(page)) if isinstance(page[0], tuple) else page
    try:
        return struct.pack(f"<{len(ids)}I", *ids)
    except struct.error:
        return b"\xff" + struct.pack(f"<{len(ids)}Q", *ids)
