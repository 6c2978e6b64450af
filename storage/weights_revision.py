"""The revision of a model's weights in the keys of stored pages. Part of storage format 1."""

import hashlib
from collections.abc import Iterable

import xxhash


def file_hash() -> xxhash.xxh3_128:
    """A new hash object, to be fed all the bytes of one weights file."""
    return xxhash.xxh3_128()


def files_revision(file_digests: Iterable[str]) -> str:
    """The revision of a set of weights files, from the hex digest of each file's `file_hash`.

    The order of the digests does not matter.
    """
    return hashlib.sha256("".join(sorted(file_digests)).encode()).hexdigest()[:32]
