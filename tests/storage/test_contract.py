"""What every store must do."""

import contextlib
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.storage.page_format import PageStore
from kvrelay.storage.registry import open_store
from tests.support.plug_ins import install_plug_ins
from tests.support.stores import lmcache_server, mooncake_master


@pytest.fixture(scope="module", params=["folder", "mooncake", "lmcache", "plug-in"])
def location(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    if request.param == "folder":
        yield str(folder)
    elif request.param == "plug-in":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", install_plug_ins(folder)["PYTHONPATH"])
            patch.syspath_prepend(folder)
            yield f"sqlite://{folder}/pages.db"
    else:
        with {"mooncake": mooncake_master, "lmcache": lmcache_server}[request.param]() as server:
            yield server.location


@pytest.fixture(scope="module")
def store(location):
    with contextlib.closing(open_store(location, 1 << 30)) as opened:
        yield opened


def test_an_entry_is_its_parts_end_to_end(store):
    page = bytearray(random.Random(0).randbytes(3_000_001))
    whole = b"head" + page
    store.write("whole", [b"head", b"", memoryview(page)])
    page[:] = bytes(len(page))
    found = store.read("whole")
    store.write("later", [page])
    store.read("later")
    assert bytes(found) == whole


def test_only_what_was_written_is_there(store):
    store.write("there", [b"1"])
    assert store.read("not-there") is None
    assert store.contains(["not-there", "there", "there", "the"]) == [False, True, True, False]
    assert store.contains([]) == []
    assert store.contains([f"far-{i}" for i in range(2000)] + ["there"]) == [False] * 2000 + [True]


def test_a_second_write_leaves_one_of_the_two(store):
    store.write("twice", [b"first"])
    store.write("twice", [b"the second"])
    assert bytes(store.read("twice")) in (b"first", b"the second")


def test_a_deleted_entry_can_be_written_anew(store):
    store.write("anew", [b"old"])
    assert bytes(store.read("anew")) == b"old"
    store.delete("anew")
    store.delete("anew")
    assert (store.contains(["anew"]), store.read("anew")) == ([False], None)
    store.write("anew", [b"newer"])
    assert bytes(store.read("anew")) == b"newer"


def test_a_reader_beside_a_writer_sees_whole_entries_or_none(store):
    values = {f"race-{i}": bytes([i]) * 200_000 for i in range(40)}

    def write():
        for key, value in values.items():
            store.write(key, [value[:1000], value[1000:]])

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        for key, value in values.items():
            while (done := writing.done(), found := store.read(key)) == (False, None):
                pass
            assert found is not None, done and writing.exception()
            assert bytes(found) == value


def test_a_damaged_page_is_a_miss_until_it_is_put_again(store):
    class Garbling:
        def write(self, key, parts):
            store.write(key, [parts[0], bytes(len(parts[1]))])

    group, digest = KVCacheSpec("full", 1, 1, 2, 4, "float32"), bytes(32)
    page = bytes(range(group.page_bytes))
    page_store = PageStore(store, "model", "revision", "float32", "")
    PageStore(Garbling(), "model", "revision", "float32", "").put(group, digest, page)
    assert (page_store.get(group, digest), page_store.num_damaged) == (None, 1)
    page_store.put(group, digest, page)
    assert page_store.get(group, digest) == page


def test_another_process_shares_the_entries(store, location):
    store.write("ours", [b"from the test"])
    # It lends Mooncake no memory, so what it writes outlives it.
    theirs = location.replace("segment_gb=0.06", "segment_gb=0")
    script = f"""
from kvrelay.storage.registry import open_store
store = open_store({theirs!r}, 1 << 30)
store.write("theirs", [store.read("ours"), b" and back"])
store.close()
import sys
assert not {{"torch", "xxhash", "mooncake", "lmcache"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True, timeout=120)
    assert bytes(store.read("theirs")) == b"from the test and back"
