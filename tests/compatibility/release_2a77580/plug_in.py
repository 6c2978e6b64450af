"""A third party's backend, as small as one can be. Its library has no fence."""

import ctypes
import os
from pathlib import Path

from kvrelay.transfer import OneSidedBackend


class FileLibrary:
    """Writes into the receiver's pool through its file."""

    def __init__(self, memory):
        self._memory = memory

    def register(self, address):
        pass

    def unregister(self, address):
        pass

    def endpoint(self):
        return f"{self._memory.address} /proc/{os.getpid()}/fd/{self._memory.fd}".encode()

    def write(self, endpoint, copies):
        base, path = endpoint.decode().split()
        with Path(path).open("r+b", buffering=0) as pool:
            for source, destination, num_bytes in copies:
                os.pwrite(
                    pool.fileno(), ctypes.string_at(source, num_bytes), destination - int(base)
                )

    def close(self):
        pass


def start(context):
    return OneSidedBackend("files", FileLibrary(context.memory), context, make_mapper=None)
