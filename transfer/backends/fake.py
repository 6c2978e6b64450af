"""The `fake` backend: decode runs on KV of zeros, so that it can be load-tested without prefill."""

import logging
from typing import NoReturn

from kvrelay.common.errors import ConfigError
from kvrelay.proto.handoff_pb2 import BackendOffer
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.base import CommonKVReceiver
from kvrelay.transfer.room import KVPoll, Room

logger = logging.getLogger(__name__)

WARNING = "THE OUTPUT IS MEANINGLESS: --transfer-backend fake computes no KV for prompts"


class FakeKVReceiver(CommonKVReceiver):
    """A receiver that fills its pages with zeros, and succeeds at once."""

    def poll(self) -> KVPoll:
        self.room.advance(KVPoll.WaitingForInput)
        return self.room.status

    def failure_exception(self) -> NoReturn:
        self.room.raise_cause()

    def send_destinations(self, first_page: int, pages: list[int]) -> None:
        # Write the zeros for real. The OS maps all untouched memory to a single page, which would
        # make attention unrealistically fast.
        zeros = bytes(self.memory.group.page_bytes)
        for batch, buffers in self.memory.landing_batches(pages):
            for buffer in buffers:
                buffer[:] = zeros
            self.memory.commit(batch, buffers, self.room.cut.destinations)
        self.room.advance(KVPoll.Success)


class FakeBackend:
    """The decode-only backend that makes `FakeKVReceiver`s."""

    def __init__(self, context: BackendContext) -> None:
        if context.role != "decode":
            raise ConfigError("the fake backend stands in for prefill. Start no prefill worker.")
        self.offer = BackendOffer(name="fake")
        self._memory = context.memory
        logger.warning(WARNING)

    def sender(self, room: Room, num_tokens: int) -> NoReturn:
        raise RuntimeError("only decode workers have the fake backend")

    def receiver(self, room: Room) -> FakeKVReceiver:
        return FakeKVReceiver(room, self._memory)

    def close(self) -> None:
        """The backend holds nothing to release."""
