"""A store behind a server, whose client runs in a process of its own.

Mooncake's client holds the GIL while it connects and closes: for 90 s if the master is absent.
No client's call can be cancelled either. A process stalls nobody, and can be killed.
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
    def __init__(self, location: str) -> None:
        self._location = location
        self._server = parse_server(location)
        self._lock = threading.Lock()
        self._closed = False
        self._watch: socket.socket | None = None  # Says nothing, and ends when the server does.
        self._client = _Client(self._server.kind.client, location)
        try:
            self._client.wait_until_loaded()
        except OSError as error:
            self._client.end()
            raise ConfigError(
                f"--storage-cache: the library for {location} cannot load ({error}). "
                f"{self._server.kind.cure}"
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
        self._client.hang_up()  # Ends a call that is under way.
        with self._lock:
            self._client.end(_CLOSE_TIMEOUT_S)
            self._stop_watching()

    def _call(
        self, code: StoreMessageCode, text: str, parts: Sequence[Buffer] = ()
    ) -> bytearray | None:
        with self._lock:
            if self._closed:
                raise OSError("the store is closed")
            self._find_server()
            try:
                if self._client.has_ended:
                    self._client.end()
                    self._client = _Client(self._server.kind.client, self._location)
                    self._client.wait_until_loaded()
                self._client.channel.send(code, text, parts)
                answer, problem, body = self._client.channel.receive()
            except OSError:
                self._stop_watching()  # A host that vanished has not closed it.
                if not self._closed:
                    self._client.end()
                raise
        if answer == StoreMessageCode.FAILED:
            raise OSError(problem)
        return None if answer == StoreMessageCode.MISSING else body

    def _find_server(self) -> None:
        """The clients take many seconds to tell that a server is gone."""
        if self._watch and not _is_quiet(self._watch):
            self._stop_watching()
            self._client.end()
        if not self._watch:
            address = self._server.host, self._server.port
            try:
                self._watch = socket.create_connection(address, _CONNECT_TIMEOUT_S)
            except OSError as error:
                raise OSError(f"cannot reach {join_address(*address)}: {error}") from error
            self._watch.setblocking(False)

    def _stop_watching(self) -> None:
        if self._watch:
            self._watch.close()
        self._watch = None


class _Client:
    def __init__(self, module: str, location: str) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), location],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # A drain after Ctrl-C still has writes to finish.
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
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        self._process.kill()
        self._process.wait()


def _is_quiet(connection: socket.socket) -> bool:
    try:
        connection.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
