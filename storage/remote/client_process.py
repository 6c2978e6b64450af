"""The main loop of the child process that runs a store's client library."""

import contextlib
import signal
import socket
import sys
from collections.abc import Callable

from kvrelay.storage.base import Buffer, Store
from kvrelay.storage.remote.channel import StoreChannel, StoreMessageCode
from kvrelay.storage.remote.servers import StoreServerUrl, parse_server

# SIGALRM ends this process if a call takes this long. The signal works even if the call is stuck
# inside a library and the parent process (the worker's rank) is no longer there to kill it.
_STUCK_S = 30


def serve(load: Callable[[], object], connect: Callable[[StoreServerUrl], Store]) -> None:
    """Answer the rank's requests until it closes the socket.

    `load` imports the library, and `connect` makes the store at the first request. The command line
    has the socket's file descriptor and the store's URL.
    """
    channel = StoreChannel(socket.socket(fileno=int(sys.argv[1])))
    server = parse_server(sys.argv[2])
    store = None
    with contextlib.suppress(ConnectionError):
        try:
            load()
        except ImportError as error:
            channel.send(StoreMessageCode.FAILED, str(error))
            return
        channel.send(StoreMessageCode.DONE)
        while True:
            request = channel.receive()
            signal.alarm(_STUCK_S)
            try:
                store = store or connect(server)
                answer = _carry_out(store, *request)
            except (OSError, RuntimeError) as error:
                channel.send(StoreMessageCode.FAILED, str(error))
            else:
                channel.send(
                    StoreMessageCode.MISSING if answer is None else StoreMessageCode.DONE,
                    parts=[answer or b""],
                )
            signal.alarm(0)
    if store:
        signal.alarm(_STUCK_S)
        store.close()


def _carry_out(store: Store, code: StoreMessageCode, keys: str, body: bytearray) -> Buffer | None:
    """Run one request, and return the answer's body, or None if a read found no entry.

    `keys` is one key, or for CONTAINS several keys joined by spaces.
    """
    if code == StoreMessageCode.CONTAINS:
        return bytes(store.contains(keys.split()))
    if code == StoreMessageCode.READ:
        return store.read(keys)
    if code == StoreMessageCode.WRITE:
        store.write(keys, [body])
    else:
        store.delete(keys)
    return b""
