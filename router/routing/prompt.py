"""A prompt as routing sees it: a length, and the hashes of its pages."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from kvrelay.cache.hashing import block_hash, page_digests, published_ids, root_digest

# The `id_format` of another engine's server, whose pages are hashed under `server_salt`.
SERVER_ID_FORMAT = "server"


def server_salt(cache_salt: str | None) -> str:
    """The cache salt that another engine's server gets. vLLM allows only short, plain salts."""
    return hashlib.sha256(cache_salt.encode()).hexdigest() if cache_salt else ""


class PageHashing(NamedTuple):
    """The settings that decide under which hashes a worker publishes a prompt's pages."""

    page_size: int = 16
    id_format: str = "default"


@dataclass(frozen=True)
class HashedPrompt:
    """A prompt's length and page hashes. `kvrelay simulate` builds these without any tokens."""

    num_tokens: int  # The tokens that prefill covers: all but the last.
    hashes: Callable[[PageHashing], Sequence[int]]  # One for each whole page of those tokens.

    @classmethod
    def of(cls, tokens: Sequence[int], cache_salt: str | None) -> Self:
        """Hash `tokens` on demand, once for each `PageHashing`."""
        num_tokens = len(tokens) - 1

        @functools.cache
        def hashes(hashing: PageHashing) -> list[int]:
            size = hashing.page_size
            whole_pages = tokens[: num_tokens // size * size]
            salt = server_salt(cache_salt) if hashing.id_format == SERVER_ID_FORMAT else cache_salt
            digests = page_digests(whole_pages, size, root_digest(salt))
            return published_ids(list(map(block_hash, digests)), cache_salt, hashing.id_format)

        return cls(num_tokens, hashes)
