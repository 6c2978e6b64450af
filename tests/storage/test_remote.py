"""Stores behind real servers that are late, gone, stuck or full."""

import contextlib
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvrelay.common.errors import ConfigError
from kvrelay.storage.registry import open_store
from kvrelay.storage.remote import remote_store
from tests.support.programs import Program, is_running, wait_for
from tests.support.stores import StoreServer, lmcache_server, mooncake_master


def opened(location):
    return contextlib.closing(open_store(location, 0))


def client_of(location, parent=None):
    children = psutil.Process(parent).children()
    [client] = [each for each in children if is_running(each) and location in each.cmdline()]
    return client


def assert_works(store, key):
    store.write(key, [key.encode()])
    assert store.read(key) == key.encode()


@pytest.mark.parametrize("make", [mooncake_master, lmcache_server])
def test_a_server_may_start_late_die_and_come_back(make):
    server = make()
    with opened(server.location) as store:
        with pytest.raises(OSError, match=f"cannot reach 127.0.0.1:{server.port}"):
            store.contains(["early"])
        with server:
            assert_works(store, "first")
        with pytest.raises(OSError, match="cannot reach"):
            store.read("first")
        with server:
            assert store.contains(["first"]) == [False]
            assert_works(store, "second")
            client = client_of(server.location)
            store.close()
    assert not is_running(client)
    with pytest.raises(OSError, match="closed"):
        store.read("second")


def test_a_stuck_master_fails_a_call_at_its_deadline(monkeypatch):
    monkeypatch.setattr(remote_store, "_CALL_TIMEOUT_S", 1)
    with mooncake_master() as master, opened(master.location) as store:
        master.process.send_signal(signal.SIGSTOP)
        with pytest.raises(TimeoutError):  # In this process, the client would keep the GIL.
            store.contains(["stuck"])
        master.process.send_signal(signal.SIGCONT)
        monkeypatch.undo()
        assert_works(store, "thawed")


def test_closing_ends_a_call_that_is_under_way(monkeypatch):
    monkeypatch.setattr(remote_store, "_CLOSE_TIMEOUT_S", 0)
    with mooncake_master() as master, opened(master.location) as store:
        master.process.send_signal(signal.SIGSTOP)
        client = client_of(master.location)
        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(store.read, "stuck")
            wait_for(lambda: client.net_connections("tcp"), "the client to connect")
            store.close()
            assert isinstance(call.exception(), ConnectionResetError)


def test_what_a_killed_worker_held_is_lost_and_its_client_ends():
    with mooncake_master() as master, opened(master.location.replace("0.06", "0")) as store:
        script = (
            "from kvrelay.storage.registry import open_store; import signal;"
            f"store = open_store({master.location!r}, 0); store.write('lent', [b'1']);"
            "print('written', flush=True); signal.pause()"
        )
        with Program(sys.executable, "-P", "-c", script) as worker:
            worker.wait_for_log("written")
            assert store.read("lent") == b"1"
            client = client_of(master.location, worker.process.pid)
            worker.kill()
            wait_for(lambda: not is_running(client), "the orphaned client to end")
        assert (store.contains(["lent"]), store.read("lent")) == ([False], None)
        with pytest.raises(OSError, match="could not write"):  # Nobody lends memory now.
            store.write("homeless", [b"1"])


def test_a_full_mooncake_evicts_and_a_killed_client_is_replaced(caplog):
    master = mooncake_master("--default_kv_lease_ttl=1", segment_gb=0.016)
    with master, opened(master.location) as store:
        assert "listens on every interface" in caplog.text
        keys = [f"page-{i}" for i in range(40)]

        def written(key):
            with contextlib.suppress(OSError):
                store.write(key, [bytes(1 << 20)])
                return True

        for key in keys:
            wait_for(lambda key=key: written(key), "room")
        assert 0 < sum(store.contains(keys)) <= 16
        (client := client_of(master.location)).kill()
        wait_for(lambda: written("again") and store.read("again"), "a new client")
        assert client_of(master.location) != client


@pytest.mark.slow
def test_lmcache_logs_in_and_outlasts_a_full_server_and_a_foreign_value(monkeypatch):
    monkeypatch.setenv("LMCACHE_RESP_PASSWORD", "for-this-test")
    server = lmcache_server("--maxmemory", "4mb", "--requirepass", "for-this-test")
    with server, opened(server.location) as store:
        with pytest.raises(OSError, match="LMCache: SET"):
            store.write("large", [bytes(8 << 20)])
        assert_works(store, "small")
        with socket.create_connection(("127.0.0.1", server.port), 60) as other:
            other.sendall(b"AUTH for-this-test\r\nSET small longer-than-before\r\n")
            assert other.makefile("rb").read(10) == b"+OK\r\n" * 2
        assert (store.read("small"), store.contains(["small"])) == (None, [False])
        assert_works(store, "small")


@pytest.mark.parametrize("scheme", ["mooncake", "lmcache"])
def test_a_library_that_cannot_load_is_refused_with_an_install_hint(scheme, tmp_path, monkeypatch):
    (tmp_path / f"{scheme}.py").write_text("raise ImportError('libmissing.so')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(ConfigError, match=rf"libmissing\.so.*pip install.*{scheme}"):
        open_store(StoreServer(scheme, lambda port: []).location, 0)
