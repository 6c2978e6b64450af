"""Turns the KV events of another engine's server into events about the router's own page hashes.

A server names its *blocks* by hashes that the router cannot compute, and a block may have any
number of tokens. But an event also lists its blocks' tokens and names the block before them, so
the router can hash the same tokens itself, in *pages* of a size that it chooses.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from kvrelay.cache.events import AllBlocksCleared, BlockRemoved, BlockStored, KVCacheEvent, Medium
from kvrelay.cache.hashing import block_hash, page_digests, root_digest
from kvrelay.cache.server_events import (
    ServerBlocksRemoved,
    ServerBlocksStored,
    ServerHash,
    decode_server_batch,
)

_MAX_BLOCKS = 1 << 23  # Past this many, the server is not reporting its evictions.
# A prompt that repeats itself has many places where blocks could start. Only so many are compared.
_MAX_CANDIDATES = 16


@dataclass(slots=True)
class _Block:
    """A block that the server holds, and the router's hashing of the prefix that ends with it."""

    digest: bytes  # Of the prefix's last whole page.
    rest: tuple[int, ...] = ()  # The prefix's tokens after that page.
    pages: Sequence[int] = ()  # The hashes of the pages that end within this block.
    media: tuple[Medium, ...] = ()  # The tier of each copy of the block.


@dataclass(eq=False)
class SentPrompt:
    """A prompt that the router has lately sent to the server."""

    token_ids: Sequence[int]
    cache_salt: str  # As the server got it.
    page_size: int = field(repr=False)

    def find(self, token_ids: list[int]) -> int | None:
        """The position, if any, from which the prompt goes on as `token_ids` do."""
        head, positions = token_ids[: self.page_size], self._positions.get(token_ids[0], ())
        candidates = (at for at in positions if self.token_ids[at : at + len(head)] == head)
        for at in islice(candidates, _MAX_CANDIDATES):
            own = self.token_ids[at : at + len(token_ids)]
            if own == token_ids[: len(own)]:
                return at
        return None

    @functools.cached_property
    def _positions(self) -> dict[int, list[int]]:
        positions = defaultdict(list)
        for at in range(1, len(self.token_ids)):
            positions[self.token_ids[at]].append(at)
        return positions


class EventTranslator:
    """Follows one server's blocks. `KVEventSequencer` gives it each batch once, and in order."""

    def __init__(self, page_size: int, *, stores_copies: bool) -> None:
        """`stores_copies` means that the server may hold and report copies of one block."""
        # The prompts recently sent to the server, oldest first. If an event names a parent block
        # that the router does not know, such as a system prompt's from before the router started,
        # `_find_parent` searches these prompts for the event's tokens to recover the prefix.
        self.sent_prompts: dict[SentPrompt, None] = {}
        self._page_size = page_size
        self._stores_copies = stores_copies
        self._group: int | None = None  # The one cache group that is followed.
        self._blocks: dict[ServerHash, _Block] = {}
        self._num_holders: defaultdict[Medium, Counter[int]] = defaultdict(Counter)  # By page.

    def translate(self, payload: bytes) -> list[KVCacheEvent]:
        """Raises `ValueError`, and changes nothing, if the payload is not a batch of KV events."""
        events: list[KVCacheEvent] = []
        for event in decode_server_batch(payload):
            if isinstance(event, AllBlocksCleared) or len(self._blocks) > _MAX_BLOCKS:
                events.append(self.clear())
            elif isinstance(event, ServerBlocksStored):
                self._group = event.group if self._group is None else self._group
                if event.group == self._group:
                    events += self._store(event)
            elif event.group == self._group:
                events.append(self._remove(event))
        return events

    def clear(self) -> AllBlocksCleared:
        """Forget every block, and return the event that does the same to an index."""
        self._blocks.clear()
        self._num_holders.clear()
        return AllBlocksCleared()

    def _store(self, event: ServerBlocksStored) -> list[KVCacheEvent]:
        pages: list[int] = []
        size, previous = event.block_size, self._find_parent(event, pages)
        # A last block may be short. With fewer hashes, it is unknown which blocks they name.
        has_tokens = size > 0 and -(-len(event.token_ids) // size) == len(event.hashes)
        for at, name in enumerate(event.hashes):
            block = self._blocks.get(name)
            if not block and previous and has_tokens:
                tokens = event.token_ids[at * size : (at + 1) * size]
                block = self._blocks[name] = self._extend(previous, tokens)
            if block:
                pages += self._add_copy(block, event.medium)
            previous = block
        return [BlockStored(pages, None, [], self._page_size, event.medium)]

    def _find_parent(self, event: ServerBlocksStored, pages: list[int]) -> _Block | None:
        """The block before the event's. If it has to be inferred, add its pages to `pages`."""
        if event.parent is None:
            return _Block(root_digest(event.cache_salt))
        if (parent := self._blocks.get(event.parent)) or not event.token_ids:
            return parent
        for prompt in reversed(self.sent_prompts):
            if at := prompt.find(event.token_ids):
                # The earlier blocks' names are unknown, so the parent stands for the whole prefix.
                parent = self._extend(_Block(root_digest(prompt.cache_salt)), prompt.token_ids[:at])
                self._blocks[event.parent] = parent
                pages += self._add_copy(parent, event.medium)
                return parent
        return None

    def _extend(self, parent: _Block, token_ids: Sequence[int]) -> _Block:
        tokens = (*parent.rest, *token_ids)
        num_paged = len(tokens) // self._page_size * self._page_size
        digests = page_digests(tokens[:num_paged], self._page_size, parent.digest)
        digest = digests[-1] if digests else parent.digest
        return _Block(digest, tokens[num_paged:], tuple(map(block_hash, digests)))

    def _add_copy(self, block: _Block, medium: Medium) -> Sequence[int]:
        """Record a copy of the block. Return the pages that the tier gains by it."""
        is_held = medium in block.media
        if not is_held or (self._stores_copies and medium is Medium.GPU):
            block.media += (medium,)
        if is_held:
            return ()
        self._num_holders[medium].update(block.pages)
        return block.pages

    def _remove(self, event: ServerBlocksRemoved) -> BlockRemoved:
        medium, gone = event.medium, []
        holders = self._num_holders[medium]
        for name in event.hashes:
            if not (block := self._blocks.get(name)) or medium not in block.media:
                continue
            at = block.media.index(medium)
            block.media = block.media[:at] + block.media[at + 1 :]
            if not block.media:
                del self._blocks[name]
            for page in () if medium in block.media else block.pages:
                if (count := holders.pop(page)) > 1:
                    holders[page] = count - 1
                else:
                    gone.append(page)
        return BlockRemoved(gone, medium)
