"""Requests whose KV is to come from a prefill worker."""

from collections.abc import Callable, Iterator
from itertools import count

from kvrelay.cache.base import BasePrefixCache
from kvrelay.common.errors import KVTransferError
from kvrelay.engine.scheduler.request import Phase, Request
from kvrelay.proto.worker_pb2 import Handoff, Job
from kvrelay.transfer.manager import KVTransferManager, Transfer
from kvrelay.transfer.room import KVPoll


class TransferQueue:
    def __init__(self, transfer_manager: KVTransferManager, cache: BasePrefixCache) -> None:
        self._transfer_manager = transfer_manager
        self._cache = cache
        self._fake_rooms = count(1)
        self._receivers: dict[Request, Transfer] = {}  # Oldest first.
        self._uninvited: set[Request] = set()

    def handoff_of(self, job: Job) -> Handoff | None:
        if self._transfer_manager.is_fake:
            return Handoff(room=next(self._fake_rooms), peer=self._transfer_manager.me)
        return job.handoff if job.HasField("handoff") else None

    def open(self, request: Request, handoff: Handoff) -> None:
        receiver = self._transfer_manager.open_receiver(handoff.room, handoff.peer, request.id)
        self._receivers[request] = receiver
        self._uninvited.add(request)
        request.remote_prefill = True

    def can_be_invited(self, request: Request) -> bool:
        """A rank that has yet to open the room would answer that it is gone."""
        return self._receivers[request].is_on_every_rank()

    def close(self, request: Request) -> None:
        """Call this before the request's pages are freed or decoded."""
        self._uninvited.discard(request)
        if receiver := self._receivers.pop(request, None):
            receiver.clear()
            if receiver.may_be_written():
                pages = self._cache.quarantine(request.table)
                self._transfer_manager.quarantine.hold(receiver.id, request.id, pages)

    def poll(self) -> Iterator[tuple[Request, KVPoll]]:
        """The requests that have just been invited, have succeeded or have failed."""
        for request, receiver in list(self._receivers.items()):
            status = receiver.poll()
            if status is KVPoll.WaitingForInput and request in self._uninvited:
                self._uninvited.remove(request)
                yield request, status
            elif status in (KVPoll.Success, KVPoll.Failed):
                yield request, status

    def ask_for_missing_pages(self, request: Request) -> None:
        self._receivers[request].send_destinations(request.table, request.prefill_length)

    def release(self, request: Request) -> None:
        """Closes a room that succeeded."""
        receiver = self._receivers[request]
        if num_tokens := request.prefill_length - request.num_computed:
            self._transfer_manager.received_tokens[receiver.backend] += num_tokens
            for group, wanted in receiver.wanted.items():
                self._transfer_manager.received_pages[group] += len(wanted.pages)
            # Prefill computed all that its own cache lacked, whatever ours had.
            request.num_cached_tokens = min(
                receiver.verdict.cached_tokens, request.num_prompt_tokens
            )
        self.close(request)

    def failure(self, request: Request) -> KVTransferError:
        return self._transfer_manager.count_failure(self._receivers[request])

    def abort_newest_unstarted(self, may_revoke: Callable[[Request], bool]) -> Request | None:
        """Gives up a reservation for which nothing has been sent yet."""
        for request, receiver in reversed(self._receivers.items()):
            if (
                request.phase is Phase.RECEIVING
                and receiver.verdict.status.is_open
                and not receiver.verdict.started
                and may_revoke(request)
            ):
                receiver.revoke("decode needs the pages for its streams")
                return request
        return None
