"""The index of a server's cache, from events with the server's own block size and hashes."""

import hashlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.cache.events import Medium
from kvrelay.router.routing.event_translator import EventTranslator, SentPrompt
from kvrelay.router.routing.kv_index import KVIndex
from kvrelay.router.routing.prompt import SERVER_ID_FORMAT, HashedPrompt, PageHashing, server_salt
from kvrelay.router.routing.sent_pages import SentPages

PAGE = 4
PROMPT = list(range(100, 124))


def hashes_of(prompt, salt=None):
    return HashedPrompt.of([*prompt, 0], salt).hashes(PageHashing(PAGE, SERVER_ID_FORMAT))


def name_of(prefix):
    return hashlib.sha1(repr(list(prefix)).encode()).digest() if prefix else None


def stored(prompt, start, size, **fields):
    ends = range(start + size, len(prompt) + 1, size)
    return {
        "type": "BlockStored",
        "block_hashes": [name_of(prompt[:end]) for end in ends],
        "parent_block_hash": name_of(prompt[:start]),
        "token_ids": prompt[start : ends[-1]],
        "block_size": size,
        **fields,
    }


def removed(prefix, **fields):
    return {"type": "BlockRemoved", "block_hashes": [name_of(prefix)], **fields}


class Follower:
    def __init__(self):
        self.translator, self.index = EventTranslator(PAGE, stores_copies=True), KVIndex()

    def apply(self, *events):
        self.index.apply(self.translator.translate(msgspec.msgpack.encode([0.0, events, 0])))

    def cached_tokens(self, prompt, salt=None):
        return PAGE * sum(self.index.overlap(hashes_of(prompt, salt)).values())


@given(
    st.sampled_from([1, 3, 4, 6, 8]),
    st.lists(st.lists(st.integers(0, 1), max_size=20) | st.integers(0, 99), max_size=30),
)
def test_the_index_holds_the_whole_pages_of_the_servers_blocks(size, steps):
    """A step is a prompt that the server stores, or picks a last block that the server evicts."""
    follower, held = Follower(), set()
    for step in steps:
        if isinstance(step, list):
            prefixes = [tuple(step[:end]) for end in range(size, len(step) + 1, size)]
            if new := [prefix for prefix in prefixes if prefix not in held]:
                follower.apply(stored(step, len(new[0]) - size, size))
                held.update(new)
        elif leaves := sorted(held - {prefix[:-size] for prefix in held}):
            held.remove(leaf := leaves[step % len(leaves)])
            follower.apply(removed(leaf))
        assert follower.index.tiers[Medium.GPU] == {h for each in held for h in hashes_of(each)}


def test_an_older_releases_arrays_mean_the_same_as_maps():
    follower = Follower()
    follower.apply(["BlockStored", [2**64 - 1, 7], None, PROMPT[:16], 8, None, "GPU"])
    assert follower.cached_tokens(PROMPT) == 16
    follower.apply(["BlockRemoved", [7], "GPU"])
    assert follower.cached_tokens(PROMPT) == 8
    follower.apply(["AllBlocksCleared"])
    assert follower.cached_tokens(PROMPT) == 0


def test_the_token_pairs_of_eagle_count_as_their_first_tokens():
    follower = Follower()
    follower.apply(stored(PROMPT, 0, 8, token_ids=[[n, n + 1] for n in PROMPT]))
    assert follower.cached_tokens(PROMPT) == 24


def test_a_block_stays_until_its_last_copy_in_any_tier_is_gone():
    follower, block = Follower(), PROMPT[:8]
    follower.apply(*[stored(block, 0, 8)] * 2, stored(block, 0, 8, medium="CPU", token_ids=[]))
    follower.apply(removed(block))
    assert follower.index.overlap(hashes_of(block))[Medium.GPU] == 2
    follower.apply(removed(block))
    assert follower.index.overlap(hashes_of(block)) == {Medium.GPU: 0, Medium.CPU_PINNED: 2}


@pytest.mark.parametrize(
    "fields",
    [
        {"cache_salt": server_salt("team")},
        {"extra_keys": [[server_salt("team")], None, None]},
        {"lora_name": "adapter"},
        {"extra_keys": [[["image", 0]], None, None]},
        {"kv_cache_spec_kind": "sliding_window"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_blocks_that_a_plain_prompt_cannot_use_do_not_match_it(fields):
    follower = Follower()
    follower.apply(stored(PROMPT, 0, 8, **fields))
    assert follower.cached_tokens(PROMPT) == 0
    assert follower.cached_tokens(PROMPT, "team") == 24 * (server_salt("team") in str(fields))


def test_a_sent_prompt_places_blocks_whose_parent_was_stored_before_the_router_came():
    follower = Follower()
    follower.apply(stored(PROMPT, 8, 8))
    assert follower.cached_tokens(PROMPT) == 0
    follower.translator.sent_prompts[SentPrompt(PROMPT, "", PAGE)] = None
    follower.apply(stored(PROMPT, 8, 8))
    assert follower.cached_tokens(PROMPT) == 24


@pytest.mark.parametrize("pattern", [[1], [1, 2]])
def test_the_search_in_a_sent_prompt_is_not_quadratic(pattern):
    class CountedTokens(list):
        num_copied = 0

        def __getitem__(self, at):
            item = super().__getitem__(at)
            self.num_copied += len(item) if isinstance(at, slice) else 0
            return item

    prompt = CountedTokens([*pattern * 4000, 3])
    assert SentPrompt(prompt, "", PAGE).find([1] * 999 + [2]) is None
    assert prompt.num_copied < 10 * len(prompt)


@pytest.mark.parametrize(
    "batch",
    [7, [], [0, 7], [0, [[]]], [0, [stored(PROMPT, 0, 8), {}]], [0, [stored([-1] * 8, 0, 8)]]],
)
def test_a_malformed_batch_changes_nothing(batch):
    follower = Follower()
    with pytest.raises(ValueError, match="not a batch of KV events"):
        follower.translator.translate(msgspec.msgpack.encode(batch))
    follower.apply(stored(PROMPT, 0, 8))
    assert follower.cached_tokens(PROMPT) == 24


def test_without_events_the_oldest_prompt_is_forgotten_from_its_end():
    sent, index = SentPages(capacity_pages=8), KVIndex()
    prompts = [hashes_of([first, *PROMPT[:11]]) for first in range(3)]
    for number in (0, 1, 0, 2):
        index.apply(sent.add(prompts[number]))
    assert [index.overlap(each)[Medium.GPU] for each in prompts] == [3, 2, 3]
