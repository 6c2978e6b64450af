import contextlib
import errno
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from kvrelay.storage.local import ledger
from kvrelay.storage.local.folder_store import SUBFOLDER, FolderStore
from kvrelay.storage.local.quota import OTHER_KEY_PREFIX

BLOCK = 4096


def fill(store, keys):
    for key in keys:
        store.write(key, [bytes(BLOCK)])


def names(folder, kind="page"):
    paths = (folder / SUBFOLDER).glob(f"*.{kind}")
    return {path.stem.removeprefix(OTHER_KEY_PREFIX) for path in paths}


def stored_bytes(folder):
    return sum(path.stat().st_size for path in (folder / SUBFOLDER).glob("*.*"))


@contextlib.contextmanager
def held_ledger(folder):
    fd = os.open(folder / SUBFOLDER, os.O_RDONLY)
    try:
        with ledger.locked_ledger(fd) as held:
            yield held
    finally:
        os.close(fd)


def command(scenario, *arguments):
    return [sys.executable, "-P", __file__, scenario.__name__, *map(str, arguments)]


@contextlib.contextmanager
def running(scenario, *arguments):
    with subprocess.Popen(command(scenario, *arguments), stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_entries_are_private_whatever_the_umask(tmp_path):
    umask = os.umask(0)
    try:
        fill(FolderStore(tmp_path / "new/deep", BLOCK), ["key"])
    finally:
        os.umask(umask)
    modes = sorted(stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*"))
    assert modes == [0o600] * 2 + [0o700] * 3


@pytest.mark.parametrize("seed", range(3))
def test_stores_that_share_a_folder_evict_the_least_recently_used(tmp_path, seed):
    rng = random.Random(seed)
    stores = [FolderStore(tmp_path, 12 * BLOCK) for _ in range(3)]
    blocks = {}  # The least recently used first.
    for _ in range(400):
        store, key = rng.choice(stores), f"k{rng.randrange(16)}"
        action = rng.choice(["write", "write", "read", "read", "delete"])
        if action == "write":
            size = rng.randint(1, 3)
            store.write(key, [bytes(size * BLOCK)])
            blocks.setdefault(key, size)
            while sum(blocks.values()) > 12:
                del blocks[next(iter(blocks))]
        elif action == "delete":
            store.delete(key)
            blocks.pop(key, None)
        elif key in blocks:
            assert store.read(key)
            blocks[key] = blocks.pop(key)
        else:
            assert store.read(key) is None
        assert names(tmp_path) == set(blocks)


def test_a_look_counts_as_a_use(tmp_path):
    store = FolderStore(tmp_path, 2 * BLOCK)
    fill(store, "ab")
    store.contains(["a"])
    fill(store, "c")
    assert names(tmp_path) == {"a", "c"}


def test_a_prefix_loses_its_deep_pages_first(tmp_path):
    store, prefix = FolderStore(tmp_path, 6 * BLOCK), [f"p{i}" for i in range(6)]
    store.contains(prefix)
    fill(store, prefix)
    fill(store, ["a", "b"])
    assert names(tmp_path) == {*prefix[:4], "a", "b"}
    store.contains(prefix)
    assert all(map(store.read, prefix[:4]))
    fill(store, ["c", "d", "e", "f"])
    assert names(tmp_path) == {*prefix[:2], "c", "d", "e", "f"}


def test_a_full_folder_is_not_listed_for_each_write(tmp_path, monkeypatch):
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda fd: listings.append(fd) or scandir(fd))
    fill(FolderStore(tmp_path, 100 * BLOCK), map(str, range(400)))
    assert len(listings) == 4


def test_a_smaller_limit_takes_hold_at_the_next_write(tmp_path):
    fill(FolderStore(tmp_path, 9 * BLOCK), "abcdefghi")
    store = FolderStore(tmp_path, 2 * BLOCK)
    with pytest.raises(OSError, match="exceeds --storage-cache-gb"):
        store.write("large", [bytes(2 * BLOCK + 1)])
    assert len(names(tmp_path)) == 9
    fill(store, "j")
    assert names(tmp_path) == {"i", "j"}


@pytest.mark.parametrize("damage", ["ledger", "garbage", "entries", "folder"])
def test_the_limit_holds_and_is_used_after_a_user_deletes(tmp_path, damage):
    store = FolderStore(folder := tmp_path / "cache", 4 * BLOCK)
    fill(store, "abcd")
    if damage == "folder":
        shutil.rmtree(folder)
        store.delete("a")
        assert (store.contains(["a"]), store.read("a")) == ([False], None)
    elif damage == "garbage":
        (folder / SUBFOLDER / "ledger").write_bytes(b"\xfe" * 16)
    else:
        for path in folder.rglob("ledger" if damage == "ledger" else "*.page"):
            path.unlink()
    fill(store, "efgh")
    assert names(folder) == set("efgh")


def test_what_is_not_an_entry_is_neither_followed_nor_deleted(tmp_path):
    store = FolderStore(tmp_path, 2 * BLOCK)
    fill(store, "a")
    root = tmp_path / SUBFOLDER
    for path in (mine := [tmp_path / "mine.page", root / "notes.txt", root / "my.draft"]):
        path.write_bytes(b"mine")
        os.utime(path, (1, 1))
    (root / f"{OTHER_KEY_PREFIX}link.page").symlink_to(mine[0])
    (root / f"{OTHER_KEY_PREFIX}folder.page").mkdir()
    os.mkfifo(root / f"{OTHER_KEY_PREFIX}pipe.page")
    for key in (others := ["link", "folder", "pipe"]):
        store.contains([key])
        assert store.read(key) is None
        store.delete(key)
    with pytest.raises(ValueError, match="not a key"):
        store.delete("../mine")
    fill(store, "bcde")
    assert names(tmp_path) == {"d", "e", *others}
    assert [(path.read_bytes(), path.stat().st_mtime) for path in mine] == [(b"mine", 1)] * 3


def test_eviction_deletes_pages_of_any_format_and_no_file_that_only_ends_in_page(tmp_path):
    store = FolderStore(tmp_path, 2 * BLOCK)
    fill(store, [f"kvrelay1-{'a' * 64}"])
    foreign = {"notes", "index-2024", "kvrelay1-notes", "f" * 64}
    for stem in (*foreign, f"kvrelay2-{'b' * 64}"):
        (path := tmp_path / SUBFOLDER / f"{stem}.page").write_bytes(b"an old file")
        os.utime(path, (1, 1))
    newest = {f"kvrelay1-{digit * 64}" for digit in "cd"}
    fill(store := FolderStore(tmp_path, 2 * BLOCK), newest)
    store.delete("notes")
    assert names(tmp_path) == foreign | newest


def test_a_folder_that_stops_being_private_is_not_used_until_it_is_mended(tmp_path):
    store = FolderStore(tmp_path, 2 * BLOCK)
    fill(store, "a")
    (tmp_path / SUBFOLDER).chmod(0o777)
    with pytest.raises(PermissionError, match="other users"):
        store.read("a")
    (tmp_path / SUBFOLDER).chmod(0o700)
    assert store.read("a") == bytes(BLOCK)


def test_a_held_ledger_fails_writes_at_a_deadline_and_no_read(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "_LOCK_TIMEOUT_S", 0.01)
    store = FolderStore(tmp_path, 2 * BLOCK)
    fill(store, "a")
    with held_ledger(tmp_path):
        with pytest.raises(TimeoutError):
            fill(store, "b")
        assert store.read("a") == bytes(BLOCK)


def write_half(folder):
    """Stops for good between the two parts of an entry."""
    write = os.write

    def write_and_stop(fd, data):
        write(fd, data)
        print(flush=True)
        signal.pause()

    os.write = write_and_stop
    FolderStore(folder, 4 * BLOCK).write("half", [bytes(BLOCK)] * 2)


def test_a_draft_counts_while_its_writer_lives_and_is_swept_after(tmp_path):
    store = FolderStore(tmp_path, 4 * BLOCK)
    with running(write_half, tmp_path):
        fill(store, "abcdef")
        assert (names(tmp_path), len(names(tmp_path, "draft"))) == ({"e", "f"}, 1)
    assert store.read("half") is None
    fill(store, "ghijkl")
    assert (names(tmp_path), names(tmp_path, "draft")) == (set("ijkl"), set())


def value_of(key):
    return bytes([int(key)]) * (1 + int(key) % 8) * BLOCK


def write_for_ever(folder, seed):
    store, rng = FolderStore(folder, 100 * BLOCK), random.Random(seed)
    while True:
        value = value_of(key := str(rng.randrange(60)))
        store.write(key, [value[:100], value[100:]])
        print(flush=True)


def test_writers_that_race_and_are_killed_leave_whole_entries_within_the_limit(tmp_path):
    store = FolderStore(tmp_path, 100 * BLOCK)
    with running(write_for_ever, tmp_path, "steady") as steady:
        for seed in range(6):
            with running(write_for_ever, tmp_path, seed) as doomed:
                for _ in range(10):
                    assert len(doomed.stdout.read(5 + seed) + steady.stdout.read(5)) == 10 + seed
                    with held_ledger(tmp_path) as held:
                        assert stored_bytes(tmp_path) <= held.total_bytes <= 100 * BLOCK
            for key in names(tmp_path):
                assert store.read(key) in (None, value_of(key))
    fill(store, (fresh := {f"n{i}" for i in range(100)}))
    assert (names(tmp_path), names(tmp_path, "draft")) == (fresh, set())


def use_a_tiny_disk(folder):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k,mode=700", "none", folder], check=True)
    store = FolderStore(folder, 1 << 30)

    def fill_the_disk():
        with pytest.raises(OSError, match="No space"), (folder / "other").open("ab") as other:
            other.write(bytes(1 << 20))

    def assert_full(num_blocks):
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            store.write("large", [bytes(num_blocks * BLOCK)])
        assert not names(folder, "draft")

    fill_the_disk()
    assert_full(1)
    (folder / "other").unlink()
    fill(store, "ab")
    fill_the_disk()
    assert_full(3)
    assert store.read("a") == bytes(BLOCK)
    fill(store, "c")  # It makes room from its own entries.
    assert names(folder) == {"a", "c"}
    (folder / "other").unlink()
    fill(store, "def")
    with held_ledger(folder) as held:
        assert held.total_bytes == stored_bytes(folder) == 5 * BLOCK


def test_a_full_disk_fails_writes_cleanly_until_there_is_room(tmp_path):
    from tests.support.needs import need_namespaces

    need_namespaces()
    subprocess.run(["unshare", "-rm", *command(use_a_tiny_disk, tmp_path)], check=True, timeout=120)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
