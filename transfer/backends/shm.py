"""The `shm` backend: on one machine, decode copies pages straight out of prefill's pool.

Only the receiver writes to decode's pages, and only inside `poll`. So no write can land after a
transfer has failed, and the pages can be reused at once.
"""

import os
import sys
from pathlib import Path
from typing import NoReturn

from kvrelay.cache.layout import PageMemory
from kvrelay.common.errors import ConfigError
from kvrelay.proto.handoff_pb2 import BackendOffer, Chunk
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.base import CommonKVReceiver, CommonKVSender
from kvrelay.transfer.control.page_ranges import decode_pages
from kvrelay.transfer.room import KVPoll, Room


class ShmKVSender(CommonKVSender):
    """A sender that moves no bytes, and only announces where the finished pages are."""

    def poll(self) -> KVPoll:
        self.start_writes(lambda write: None)  # The `Chunk` message names the source pages.
        return self.status()

    def failure_exception(self) -> NoReturn:
        self.room.raise_cause()


class ShmKVReceiver(CommonKVReceiver):
    """A receiver that reads each announced chunk from prefill's pool, through /proc."""

    def poll(self) -> KVPoll:
        while chunk := self.next_chunk():
            try:
                self._copy(chunk)
            except OSError as error:
                self.abort(f"cannot read the pool of {self.room.peer.id}: {error}")
            else:
                self.landed(chunk)
        return self.status()

    def failure_exception(self) -> NoReturn:
        self.room.raise_cause()

    def _copy(self, chunk: Chunk) -> None:
        offer = next(offer for offer in self.room.peer.offers if offer.name == "shm")
        pid, fd, inode = map(int, offer.endpoint.split(b":"))
        path = Path(f"/proc/{pid}/fd/{fd}")
        if path.stat().st_ino != inode:
            raise OSError("its process is gone")
        sources, copy_plan = iter(decode_pages(chunk.pages)), self.room.cut
        # Read the pool rather than map it. A mapping would count as this worker's memory, and would
        # keep the pool alive after prefill has exited.
        with path.open("rb", buffering=0) as pool:
            for batch, buffers in self.memory.landing_batches(self.pages_of(chunk)):
                for buffer, page in zip(buffers, sources, strict=False):
                    for source, at, size in copy_plan.pieces:
                        offset = page * copy_plan.source_page_bytes + source
                        if os.preadv(pool.fileno(), [buffer[at : at + size]], offset) != size:
                            raise OSError(f"it has no page {page}")
                self.memory.commit(batch, buffers, copy_plan.destinations)


class ShmBackend:
    """The backend for workers that can open each other's file descriptors."""

    def __init__(self, context: BackendContext) -> None:
        self._memory: PageMemory = context.memory
        self.offer = BackendOffer(name="shm", scope=_scope())
        if context.settings.kv_checksums == "off":
            # Prefill reuses an aborted transfer's pages at once, while decode may yet read them.
            # Only the checksums reveal that.
            raise ConfigError("the shm backend needs --kv-checksums on")
        if context.role == "prefill":
            if (fd := context.memory.fd) is None:
                raise ConfigError("the shm backend needs prefill's KV pool in host memory")
            self.offer.endpoint = f"{os.getpid()}:{fd}:{os.fstat(fd).st_ino}".encode()

    def sender(self, room: Room, num_tokens: int) -> ShmKVSender:
        return ShmKVSender(room, self._memory, num_tokens)

    def receiver(self, room: Room) -> ShmKVReceiver:
        return ShmKVReceiver(room, self._memory)

    def close(self) -> None:
        """The backend holds nothing to release: the pool belongs to the engine."""


def _scope() -> str:
    """A string that is equal for processes that can open each other's files through /proc."""
    if sys.platform != "linux":
        raise ConfigError("the shm backend needs Linux")
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        processes = Path("/proc/self/ns/pid").stat().st_ino
    except OSError as error:
        raise ConfigError(f"the shm backend needs /proc: {error}") from error
    return f"{boot}:{processes}:{os.geteuid()}:{os.getegid()}"
