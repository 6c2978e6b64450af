"""Real servers for --storage-cache, on loopback, and a store that is plugged in."""

import importlib.util
import shutil
import socket
from pathlib import Path

import pytest

from tests.support.needs import need_module
from tests.support.programs import Program, wait_for


class StoreServer:
    """Runs inside a `with` block. `location` is the value for --storage-cache."""

    def __init__(self, scheme, command, query=""):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            self.port = taken.getsockname()[1]
        self.location = f"{scheme}://127.0.0.1:{self.port}{query}"
        self._command = command(self.port)
        self._program = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def process(self):
        return self._program.process

    def start(self):
        """Also after `kill`, on the same port and with nothing stored."""
        self._program = Program(*self._command)
        wait_for(self._listens, f"{self.location} to listen")

    def kill(self):
        if self._program:
            with self._program:
                self._program.kill()
        self._program = None

    def _listens(self):
        assert self.process.poll() is None, self._program.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def mooncake_master(*flags, segment_gb=0.06):
    """The master is on loopback. Its clients listen on every interface, and cannot do otherwise."""
    need_module("mooncake", "mooncake")
    program = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
    fixed = "--rpc_address=127.0.0.1 --metrics_host=127.0.0.1 --metrics_port=0 --rpc_thread_num=2"
    return StoreServer(
        "mooncake",
        lambda port: [program, f"--rpc_port={port}", *fixed.split(), *flags],
        f"?segment_gb={segment_gb}&buffer_gb=0.016",
    )


def lmcache_server(*flags):
    if not importlib.util.find_spec("lmcache"):
        pytest.skip("needs lmcache: .venv/bin/pip install --no-deps lmcache==0.5.7.post1")
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        pytest.skip("needs valkey-server or redis-server: install either")
    return StoreServer(
        "lmcache",
        lambda port: [program, "--bind", "127.0.0.1", "--port", port, "--save", "", *flags],
    )
