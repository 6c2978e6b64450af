import dataclasses
import hashlib
import shutil
import struct
from pathlib import Path

import pytest
import xxhash

from kvrelay.cache.hashing import page_digests, root_digest
from kvrelay.cache.layout import KVCacheSpec
from kvrelay.storage.page_format import PageStore
from kvrelay.storage.registry import open_store

ORIGIN = {"model": "org/modèl", "weights_revision": "abc123", "dtype": "float32", "variant": "tp2"}
GROUP = KVCacheSpec("full", 2, 1, 2, 4, "bfloat16", first_layer=3, first_head=5)
TOKENS = [1, 2, 3, 4, 5, 6, 7, 70000]
DIGEST, OTHER_DIGEST = page_digests(TOKENS, 4, root_digest(None))
PAGE = bytes(range(GROUP.page_bytes))

# Written by the first release that had format 1. Never regenerate it.
SAMPLE = Path(__file__).with_name("format_1")
SAMPLE_PAGES = [
    (GROUP, None, 0),
    (GROUP, None, 1),
    (GROUP, "tenant", 1),
    (KVCacheSpec("window", 1, 2, 2, 4, "float16", window=6), None, 1),
    (KVCacheSpec("latent", 2, 1, 3, 4, "float32"), None, 0),
    (KVCacheSpec("recurrent", 2, 1, 5, 4, "float32"), None, 1),
]


def sample_pages():
    for number, (group, salt, index) in enumerate(SAMPLE_PAGES):
        digest = page_digests(TOKENS, 4, root_digest(salt))[index]
        yield group, digest, hashlib.shake_128(bytes([number])).digest(group.page_bytes)


def page_store_in(folder, **changes):
    return PageStore(open_store(str(folder), 1 << 20), **{**ORIGIN, **changes})


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.page")}


def test_format_1_is_still_read(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    for folder in (tmp_path, *tmp_path.iterdir()):
        folder.chmod(0o700)
    page_store = page_store_in(tmp_path)
    for group, digest, page in sample_pages():
        assert page_store.has(group, [digest]) == [True]
        assert page_store.get(group, digest) == page


def test_format_1_is_still_written(tmp_path):
    for each in sample_pages():
        page_store_in(tmp_path).put(*each)
    assert files_in(tmp_path) == files_in(SAMPLE)


@pytest.mark.parametrize("part", ORIGIN)
def test_another_origin_has_pages_of_its_own(tmp_path, part):
    page_store_in(tmp_path).put(GROUP, DIGEST, PAGE)
    other = page_store_in(tmp_path, **{part: "other"})
    assert (other.has(GROUP, [DIGEST]), other.get(GROUP, DIGEST)) == ([False], None)
    assert page_store_in(tmp_path).has(GROUP, [DIGEST, OTHER_DIGEST]) == [True, False]


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(KVCacheSpec)])
def test_every_field_of_the_layout_is_in_the_key(tmp_path, field):
    """A new field may join the key only where it differs from its default: see the sample."""
    page_store = page_store_in(tmp_path)
    page_store.put(GROUP, DIGEST, PAGE)
    value = {"name": "window", "dtype": "float16"}.get(field) or getattr(GROUP, field) + 1
    assert page_store.has(dataclasses.replace(GROUP, **{field: value}), [DIGEST]) == [False]


def test_any_flipped_or_missing_byte_is_a_miss_that_makes_way(tmp_path):
    page_store = page_store_in(tmp_path)
    page_store.put(GROUP, DIGEST, PAGE)
    [path] = tmp_path.rglob("*.page")
    good = path.read_bytes()
    places = range(len(good))
    damaged = [good[:i] + bytes([good[i] ^ 1 << i % 8]) + good[i + 1 :] for i in places]
    damaged += [good[:i] for i in places] + [good + b"\0", bytes(len(good))]
    for entry in damaged:
        path.write_bytes(entry)
        assert page_store.get(GROUP, DIGEST) is None
        page_store.put(GROUP, DIGEST, PAGE)
        assert page_store.get(GROUP, DIGEST) == PAGE
    assert page_store.num_damaged == len(damaged)


def test_a_sound_entry_under_another_key_is_a_miss(tmp_path):
    page_store = page_store_in(tmp_path)
    page_store.put(GROUP, DIGEST, PAGE)
    [first] = tmp_path.rglob("*.page")
    page_store.put(GROUP, OTHER_DIGEST, PAGE[::-1])
    [second] = set(tmp_path.rglob("*.page")) - {first}
    second.write_bytes(first.read_bytes())
    assert (page_store.get(GROUP, OTHER_DIGEST), page_store.get(GROUP, DIGEST)) == (None, PAGE)


@pytest.mark.parametrize(("version", "expected"), [(1, PAGE), (2, None)], ids=["same", "later"])
def test_a_sound_entry_of_a_later_format_is_a_miss(tmp_path, version, expected):
    page_store = page_store_in(tmp_path)
    page_store.put(GROUP, DIGEST, PAGE)
    [path] = tmp_path.rglob("*.page")
    fields = b"KVRELAYP" + struct.pack("<Q", version) + path.read_bytes()[16:56]
    path.write_bytes(fields + struct.pack("<Q", xxhash.xxh3_64_intdigest(fields + PAGE)) + PAGE)
    assert page_store.get(GROUP, DIGEST) == expected


def test_a_page_is_any_contiguous_buffer_of_the_right_size(tmp_path):
    page_store = page_store_in(tmp_path)
    with pytest.raises(ValueError, match="has 64 bytes, not 63"):
        page_store.put(GROUP, DIGEST, PAGE[1:])
    page_store.put(GROUP, DIGEST, memoryview(PAGE).cast("H", (4, 8)))
    assert page_store.get(GROUP, DIGEST) == PAGE
