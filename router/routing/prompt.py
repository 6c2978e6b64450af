"""A prompt as routing sees it: a length, and the hashes of its pages."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from kvrelay.cache.hashing import block_hash, page_digests, published_ids, root_digest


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
            digests = page_digests(whole_pages, size, root_digest(cache_salt))
            return published_ids(list(map(block_hash, digests)), cache_salt, hashing.id_format)

        return cls(num_tokens, hashes)
