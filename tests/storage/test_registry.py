import os

import pytest

from kvrelay.common.errors import ConfigError
from kvrelay.storage.registry import check_location, is_local, open_store
from tests.support.plug_ins import install_plug_ins


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("s3://bucket", "no store for s3://.*file://, mooncake://, lmcache://"),
        ("", "needs a name"),
        ("file://relative/path", "not file:///PATH"),
        ("mooncake://127.0.0.1", "not HOST:PORT"),
        ("mooncake://127.0.0.1:1/path", "HOST:PORT"),
        ("mooncake://127.0.0.1:1?size=1", "no option 'size'.*segment_gb"),
        ("mooncake://127.0.0.1:1?segment_gb=-1", "segment_gb: -1 is not a size"),
        ("mooncake://127.0.0.1:1?segment_gb=nan", "segment_gb: nan is not a size"),
        ("mooncake://127.0.0.1:1?buffer_gb=0", "buffer_gb: it must be at least"),
        ("mooncake://127.0.0.1:1?protocol=udp", "neither tcp nor rdma"),
        ("lmcache://me:password@127.0.0.1:1", "named lmcache://HOST:PORT$"),
    ],
)
def test_a_bad_location_is_refused_with_its_cause(text, problem):
    with pytest.raises(ValueError, match=problem):
        check_location(text)
    with pytest.raises(ConfigError, match=problem):
        open_store(text, 1 << 20)


def test_only_a_folder_is_local():
    texts = ["pages", "/a:b", "FILE:///pages", "mooncake://[::1]:1?devices=a,b", "lmcache://h:1"]
    assert [is_local(check_location(text)) for text in texts] == [True] * 3 + [False] * 2


def test_a_path_and_a_url_name_the_same_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    open_store((tmp_path / "my pages").as_uri(), 1 << 20).write("key", [b"1"])
    stores = [open_store(text, 1 << 20) for text in ("my pages", "~/my pages")]
    monkeypatch.chdir("/")
    assert [store.read("key") for store in stores] == [b"1"] * 2


def test_a_folder_that_cannot_be_private_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    (tmp_path / "linked").mkdir(0o700)
    (tmp_path / "linked/kvrelay-pages").symlink_to(tmp_path)
    for name, problem in {
        "file": "is not a folder",
        "file/below": "lies below a file",
        "open": "may be written by other users",
        "linked": "kvrelay-pages is not a folder",
    }.items():
        with pytest.raises(ConfigError, match=problem):
            open_store(str(tmp_path / name), 1 << 20)
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(ConfigError, match="belongs to another user"):
        open_store(str(tmp_path), 1 << 20)


def test_a_plug_in_is_listed_and_gets_the_limit(tmp_path, monkeypatch):
    install_plug_ins(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="sqlite://"):
        check_location("other://")
    assert open_store(f"sqlite://{tmp_path}/db", 123).max_bytes == 123


def test_a_plug_in_is_loaded_only_when_it_is_opened(tmp_path, monkeypatch):
    install_plug_ins(tmp_path, "no_such_module:open")
    monkeypatch.syspath_prepend(tmp_path)
    check_location("sqlite://db")
    with pytest.raises(ConfigError, match=r"sqlite store.*no_such_module"):
        open_store("sqlite://db", 0)
