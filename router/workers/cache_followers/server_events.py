"""Follows the cache of another engine's server: by its KV events, or else by what it was sent.

Events come in numbered batches, and a *replay* resends missed ones. Unlike a kvrelay worker, a
server cannot list its whole cache, nor say how many batches it has published.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import zmq

from kvrelay.cache.events import AllBlocksCleared, KVCacheEvent, Medium
from kvrelay.common.net.addresses import join_address
from kvrelay.common.worker_state import KVEventEndpoints, WorkerState
from kvrelay.router.routing.event_sequencer import KVEventSequencer
from kvrelay.router.routing.event_translator import EventTranslator, SentPrompt
from kvrelay.router.routing.load import LoadClaim, WorkerLoad
from kvrelay.router.routing.prompt import server_salt
from kvrelay.router.routing.sent_pages import SentPages
from kvrelay.router.workers.cache_followers.sockets import listen, request_replay
from kvrelay.router.workers.http.url import ServerUrl
from kvrelay.router.workers.job import Job
from kvrelay.router.workers.running_job import RunningJob

logger = logging.getLogger(__name__)

_EVENT_DELAY_S = 0.5  # The events about a job's pages are expected within this time of its end.
# The loss of the newest batches leaves no gap, so a replay is requested this often regardless.
_CHECK_INTERVAL_S = 2.0
_MAX_EMPTY_REPLAYS = 3  # After this many replays that bring nothing, a gap counts as lost.


class ServerCacheFollower:
    """The `CacheFollower` of one run of a server.

    The index holds the prompts that this router has sent, until the server's first batch of events
    arrives. So routing works for a server without events, and for a wrong address of its events.
    """

    def __init__(self, load: WorkerLoad, url: ServerUrl, engine: str) -> None:
        """`load` must already have the server's page size and capacity."""
        self._worker_id, self._index = load.id, load.index
        self._page_size = page_size = load.hashing.page_size
        self._capacity_pages = load.capacity_tokens // page_size
        self._sent_pages: SentPages | None = SentPages(self._capacity_pages)
        self._translator = EventTranslator(page_size, stores_copies=engine == "vllm")
        self.sequencer = KVEventSequencer(load.index, self._translate)
        self.sequencer.skip_to(0)
        self._endpoints: KVEventEndpoints | None = None
        self._has_warned = False  # Of a batch in an unknown format.
        self._needs_repair = asyncio.Event()
        self._tasks: list[asyncio.Task[NoReturn]] = []
        if url.kv_events:
            replay_address = join_address(*url.replay) if url.replay else ""
            self._endpoints = KVEventEndpoints(join_address(*url.kv_events), replay_address, engine)
            live = listen(self._endpoints.address, None, self._receive)
            loops = live, self._repair_gaps(replay_address)
            self._tasks = [asyncio.create_task(loop) for loop in loops]

    @property
    def source(self) -> str:
        return "prompts" if self._sent_pages else "events"

    def follow(self, state: WorkerState) -> WorkerState:
        """A server's metrics do not count its cached pages, so take that number from the index."""
        pages = state.pages
        indexed = len(self._index.tiers[Medium.GPU]) * self._page_size // state.page_size
        cached = min(max(indexed - pages.held, 0), pages.free)
        pages = replace(pages, cached=cached, free=pages.free - cached)
        return replace(state, pages=pages, kv_events=self._endpoints)

    def note_job(self, job: Job, claim: LoadClaim) -> Callable[[RunningJob], None]:
        prompt = SentPrompt(job.prompt_ids, server_salt(job.cache_salt), self._page_size)
        self._translator.sent_prompts[prompt] = None

        def forget() -> None:
            del self._translator.sent_prompts[prompt]
            claim.stop_expecting_pages()

        def on_close(running: RunningJob) -> None:
            if self._sent_pages and running.is_accepted:
                self._index.apply(self._sent_pages.add(claim.page_hashes))
            if self._tasks and running.is_accepted:
                asyncio.get_running_loop().call_later(_EVENT_DELAY_S, forget)
            else:
                forget()

        return on_close

    def note_flush(self) -> None:
        if self._sent_pages:
            self._sent_pages = SentPages(self._capacity_pages)
            self._index.apply([AllBlocksCleared()])

    def close(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()

    def _translate(self, payload: bytes) -> list[KVCacheEvent]:
        try:
            events = self._translator.translate(payload)
        except ValueError as error:  # A replay would only bring the same batch again.
            if not self._has_warned:
                self._has_warned = True
                logger.warning("cannot read the KV events of %s: %.500s", self._worker_id, error)
            return [] if self._sent_pages else [self._translator.clear()]
        if self._sent_pages:
            self._sent_pages = None
            return [AllBlocksCleared(), *events]
        return events

    def _receive(self, sequence: int, payload: bytes) -> None:
        self.sequencer.receive(sequence, payload)
        if self.sequencer.is_behind:
            self._needs_repair.set()

    async def _repair_gaps(self, replay_address: str) -> NoReturn:
        sequencer, num_empty = self.sequencer, 0
        while True:
            self._needs_repair.clear()
            start = sequencer.next_sequence
            if replay_address:
                await self._replay(replay_address)
            is_stuck = sequencer.is_behind and sequencer.next_sequence == start
            num_empty = num_empty + 1 if is_stuck else 0
            if is_stuck and (not replay_address or num_empty >= _MAX_EMPTY_REPLAYS):
                self._skip_to(sequencer.first_after_gap)
            if not sequencer.is_behind:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_CHECK_INTERVAL_S):
                        await self._needs_repair.wait()

    async def _replay(self, address: str) -> None:
        sequencer, start = self.sequencer, self.sequencer.next_sequence or 0
        was_behind = sequencer.is_behind
        try:
            batches = await request_replay(address, None, start)
        except zmq.ZMQError as error:
            logger.warning("cannot ask %s for its KV events: %s", self._worker_id, error)
            batches = []
        if batches and batches[0][0] > (sequencer.next_sequence or 0):
            self._skip_to(batches[0][0])  # The server no longer has the batches before that one.
        fills_gap = False
        for sequence, payload in batches:
            fills_gap |= sequence == sequencer.next_sequence
            sequencer.receive(sequence, payload)
            await asyncio.sleep(0)  # A replay may hold thousands of batches.
        sequencer.num_replays += was_behind or fills_gap

    def _skip_to(self, sequence: int) -> None:
        """Go on after lost batches. They may have evicted any block, so empty the index."""
        if not self._sent_pages:
            logger.warning("KV events of %s were lost, so its index starts again", self._worker_id)
            self._index.apply([self._translator.clear()])
        self.sequencer.skip_to(sequence)
