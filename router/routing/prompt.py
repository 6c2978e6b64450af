"""A prompt as routing sees it: a length, and the hashes of its pages."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from kvrelay.cache.hashing import block_hash, page_digests, published_ids, root_digest


class PageHashing(NamedTuple):
    """What decides the ids under which a worker publishes its pages."""

    page_size: int = 16
    id_format: str = "default"


@dataclass(frozen=True)
class HashedPrompt:
    num_tokens: int  # Those that prefill has to cover.
    hashes: Callable[[PageHashing], Sequence[int]]

    @classmethod
    def of(cls, tokens: Sequence[int], cache_salt: str | None) -> Self:
        """The last token is left out, as it is from prefill."""
        num_tokens = len(tokens) - 1

        @functools.cache
        def hashes(paging: PageHashing) -> list[int]:
            size = paging.page_size
            whole_pages = tokens[: num_tokens // size * size]
            digests = page_digests(whole_pages, size, root_digest(cache_salt))
            return published_ids(list(map(block_hash, digests)), cache_salt, paging.id_format)

        return cls(num_tokens, hashes)
