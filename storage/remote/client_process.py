"""The main loop of the child process that runs a store's client library."""

import contextlib
import signal
import socket
import sys
from collections.abc import Callable

from kvrelay.storage.base import Buffer, Store
from kvrelay.storage.remote.channel import StoreChannel, StoreMessageCode
from kvrelay.storage.remote.servers import StoreServerUrl, parse_server

# A call that takes this long makes SIGALRM end the process. That works even if the call is stuck
# inside a library, and the rank is gone.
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
                found = _carry_out(store, *request)
            except (OSError, RuntimeError) as error:
                channel.send(StoreMessageCode.FAILED, str(error))
            else:
                channel.send(
                    StoreMessageCode.MISSING if found is None else StoreMessageCode.DONE,
                    parts=[found or b""],
                )
            signal.alarm(0)
    if store:
        signal.alarm(_STUCK_S)
        store.close()


def _carry_out(store: Store, code: StoreMessageCode, text: str, body: bytearray) -> Buffer | None:
    if code == StoreMessageCode.CONTAINS:
        return bytes(store.contains(text.split()))
    if code == StoreMessageCode.READ:
        return store.read(text)
    if code == StoreMessageCode.WRITE:
        store.write(text, [body])
    else:
        store.delete(text)
    return b""
