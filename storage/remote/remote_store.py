"""A store behind a server, whose client library runs in a child process.

Mooncake's client holds the GIL while it connects and closes, for 90 s if the master is absent, and
neither library can cancel a call. A separate process cannot stall the worker, and can be killed.
"""

import contextlib
import logging
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence

from kvrelay.common.errors import ConfigError
from kvrelay.common.net.addresses import join_address
from kvrelay.storage.base import Buffer
from kvrelay.storage.remote.channel import StoreChannel, StoreMessageCode
from kvrelay.storage.remote.servers import parse_server

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 2
_LOAD_TIMEOUT_S = 120
_CALL_TIMEOUT_S = 15
_CLOSE_TIMEOUT_S = 3


class RemoteStore:
    """A `Store` that forwards each call to a child process, and restarts the child if it fails."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._server = parse_server(location)
        self._lock = threading.Lock()
        self._closed = False
        # An idle connection to the server, which closes when the server exits.
        self._liveness_socket: socket.socket | None = None
        self._client = _ClientProcess(self._server.kind.client, location)
        try:
            self._client.wait_until_loaded()
        except OSError as error:
            self._client.end()
            raise ConfigError(
                f"--storage-cache: the library for {location} cannot load ({error}). "
                f"{self._server.kind.install_hint}"
            ) from error
        if self._server.kind.warning:
            logger.warning(self._server.kind.warning)

    def contains(self, keys: list[str]) -> list[bool]:
        return (
            list(map(bool, self._call(StoreMessageCode.CONTAINS, " ".join(keys)) or b""))
            if keys
            else []
        )

    def read(self, key: str) -> Buffer | None:
        return self._call(StoreMessageCode.READ, key)

    def write(self, key: str, parts: Sequence[Buffer]) -> None:
        self._call(StoreMessageCode.WRITE, key, parts)

    def delete(self, key: str) -> None:
        self._call(StoreMessageCode.DELETE, key)

    def close(self) -> None:
        self._closed = True
        self._client.hang_up()  # Interrupts a call that is under way.
        with self._lock:
            self._client.end(_CLOSE_TIMEOUT_S)
            self._close_liveness_socket()

    def _call(
        self, code: StoreMessageCode, keys: str, parts: Sequence[Buffer] = ()
    ) -> bytearray | None:
        with self._lock:
            if self._closed:
                raise OSError("the store is closed")
            self._check_server()
            try:
                if self._client.has_ended:
                    self._client.end()
                    self._client = _ClientProcess(self._server.kind.client, self._location)
                    self._client.wait_until_loaded()
                self._client.channel.send(code, keys, parts)
                answer, problem, body = self._client.channel.receive()
            except OSError:
                # If the server's host has vanished, the liveness socket still looks open. Close it,
                # so that the next call connects again.
                self._close_liveness_socket()
                if not self._closed:
                    self._client.end()
                raise
        if answer == StoreMessageCode.FAILED:
            raise OSError(problem)
        return None if answer == StoreMessageCode.MISSING else body

    def _check_server(self) -> None:
        """Raise at once if the server is gone. The libraries take many seconds to notice that."""
        if self._liveness_socket and not _is_still_open(self._liveness_socket):
            self._close_liveness_socket()
            self._client.end()
        if not self._liveness_socket:
            address = self._server.host, self._server.port
            try:
                self._liveness_socket = socket.create_connection(address, _CONNECT_TIMEOUT_S)
            except OSError as error:
                raise OSError(f"cannot reach {join_address(*address)}: {error}") from error
            self._liveness_socket.setblocking(False)

    def _close_liveness_socket(self) -> None:
        if self._liveness_socket:
            self._liveness_socket.close()
        self._liveness_socket = None


class _ClientProcess:
    """The child process that runs `module`, and the channel to it."""

    def __init__(self, module: str, location: str) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), location],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Keeps Ctrl-C from the child: a draining worker still has writes to finish.
                start_new_session=True,
            )
        self.channel = StoreChannel(self._socket)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def wait_until_loaded(self) -> None:
        self.channel.set_timeout(_LOAD_TIMEOUT_S)
        code, problem, _ = self.channel.receive()
        if code == StoreMessageCode.FAILED:
            raise OSError(problem)
        self.channel.set_timeout(_CALL_TIMEOUT_S)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def end(self, grace_s: float = 0) -> None:
        """Close the channel, and kill the process if it has not exited within `grace_s`."""
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        self._process.kill()
        self._process.wait()


def _is_still_open(connection: socket.socket) -> bool:
    try:
        connection.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
