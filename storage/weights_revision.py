"""The weights revision in the keys of stored pages. This recipe is part of storage format 1."""

import hashlib
from collections.abc import Iterable

import xxhash


def file_hash() -> xxhash.xxh3_128:
    """A new hash for all the bytes of one weights file."""
    return xxhash.xxh3_128()


def files_revision(file_digests: Iterable[str]) -> str:
    """`file_digests` has the hex digest of each weights file's `file_hash`, in any order."""
    return hashlib.sha256("".join(sorted(file_digests)).encode()).hexdigest()[:32]
