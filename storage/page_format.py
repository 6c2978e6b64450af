"""Storage format 1: the key under which a page is stored, and the header before its bytes.

Stored entries outlive releases, so any change to a key or a byte here needs a new format number.
docs/storage.md specifies the format.
"""

import contextlib
import hashlib
import json
import struct

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.storage.base import Buffer, Store

FORMAT = 1

_MAGIC = b"KVRELAYP"
_FIELDS = struct.Struct("<8sQ32sQ")  # Magic, format, the page's `_identity`, the page's length.
_HEADER_BYTES = _FIELDS.size + 8  # The checksum follows the fields.


class PageStore:
    """One model's pages in a `Store`. It makes their keys, and verifies what it reads back.

    A page is named by its cache group and the digest (the hash) of its prefix. `variant` is
    whatever else affects the KV's bits, such as the device and the TP size. Errors of the store
    propagate.
    """

    def __init__(
        self, store: Store, model: str, weights_revision: str, dtype: str, variant: str
    ) -> None:
        import xxhash

        self._new_checksum = xxhash.xxh3_64
        self._store = store
        self._model_fields = [model, weights_revision, dtype, variant]
        self._group_hashes: dict[KVCacheSpec, bytes] = {}
        self.num_damaged = 0

    def has(self, group: KVCacheSpec, digests: list[bytes]) -> list[bool]:
        """Whether each page is stored. Pass a whole prefix in order, as a hint for eviction."""
        return self._store.contains([_key(self._identity(group, each)) for each in digests])

    def get(self, group: KVCacheSpec, digest: bytes) -> memoryview | None:
        """The page's bytes, possibly read-only. None if the entry is missing or damaged."""
        identity = self._identity(group, digest)
        found = self._store.read(_key(identity))
        if found is None:
            return None
        entry = memoryview(found)
        header, page = entry[:_HEADER_BYTES], entry[_HEADER_BYTES:]
        if len(page) == group.page_bytes and header == self._header(identity, page):
            return page
        # Delete the damaged entry so that it can be written again. Each format has its own keys, so
        # this cannot be another release's valid entry.
        self.num_damaged += 1
        with contextlib.suppress(OSError):
            self._store.delete(_key(identity))
        return None

    def put(self, group: KVCacheSpec, digest: bytes, page: Buffer) -> None:
        flat = memoryview(page).cast("B")
        if len(flat) != group.page_bytes:
            raise ValueError(f"a {group.name} page has {group.page_bytes} bytes, not {len(flat)}")
        identity = self._identity(group, digest)
        self._store.write(_key(identity), [self._header(identity, flat), flat])

    def _identity(self, group: KVCacheSpec, digest: bytes) -> bytes:
        """A hash of the format, the model, the group's layout and the page's digest."""
        if group not in self._group_hashes:
            text = json.dumps([FORMAT, *self._model_fields, *_layout(group)], separators=(",", ":"))
            self._group_hashes[group] = hashlib.sha256(text.encode()).digest()
        return hashlib.sha256(self._group_hashes[group] + digest).digest()

    def _header(self, identity: bytes, page: memoryview) -> bytes:
        fields = _FIELDS.pack(_MAGIC, FORMAT, identity, len(page))
        checksum = self._new_checksum(fields)
        checksum.update(page)
        return fields + checksum.intdigest().to_bytes(8, "little")


def _layout(group: KVCacheSpec) -> list[str | int]:
    return [
        group.name,
        group.order,
        group.dtype,
        group.page_size,
        group.first_layer,
        group.num_layers,
        group.first_head,
        group.num_kv_heads,
        group.head_dim,
        group.window,
    ]


def _key(identity: bytes) -> str:
    return f"kvrelay{FORMAT}-{identity.hex()}"
