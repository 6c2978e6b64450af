"""Requests that wait for their grammar to be compiled. They hold no room and no page."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import NamedTuple

from kvrelay.common.errors import InvalidRequestError, KvrelayError, OverloadedError
from kvrelay.engine.scheduler.request import Request
from kvrelay.engine.structured_output.matcher import GrammarManager, GrammarMatcher

# The longest that a request waits while no matcher of its grammar is made. An idle loop notices
# the timeout when the compile in hand ends, which has its own deadline.
TIMEOUT_S = 20.0


class _Wait(NamedTuple):
    grammar: bytes  # A digest, which is quick to compare in every step.
    matcher: futures.Future[GrammarMatcher]
    since_s: float


class GrammarQueue:
    """`--max-queued-requests` bounds it, since its requests count as waiting."""

    def __init__(self, grammars: GrammarManager | None, clock: Callable[[], float]) -> None:
        if grammars:
            grammars.index_vocabulary()
        self._grammars = grammars
        self._clock = clock
        self._waiting: dict[Request, _Wait] = {}  # Oldest first.
        self._progress_s: dict[bytes, float] = {}  # By grammar: when its last matcher was made.

    def open(self, request: Request, grammar: str) -> None:
        if self._grammars is None:
            raise InvalidRequestError("this worker's engine cannot follow a schema or grammar")
        future = self._grammars.start(grammar, request.output_ids, request.group)
        digest = hashlib.sha256(grammar.encode()).digest()
        self._waiting[request] = _Wait(digest, future, self._clock())

    def close(self, request: Request) -> None:
        if wait := self._waiting.pop(request, None):
            wait.matcher.cancel()

    def poll(self) -> Iterator[tuple[Request, GrammarMatcher | KvrelayError]]:
        """Takes out the requests whose wait is over.

        Each output needs a matcher of its own, so a large batch may take longer than `TIMEOUT_S`.
        Every matcher that is made restarts the timeout of the requests with the same grammar.
        """
        now_s = self._clock()
        for request, wait in list(self._waiting.items()):
            if wait.matcher.done():
                self.close(request)
                self._progress_s[wait.grammar] = now_s
                error = wait.matcher.exception()
                yield request, error if isinstance(error, KvrelayError) else wait.matcher.result()
        wanted = {wait.grammar for wait in self._waiting.values()}
        self._progress_s = {
            grammar: at_s
            for grammar, at_s in self._progress_s.items()
            if grammar in wanted and now_s < at_s + TIMEOUT_S
        }
        for request, wait in list(self._waiting.items()):
            if now_s >= wait.since_s + TIMEOUT_S and wait.grammar not in self._progress_s:
                self.close(request)
                why = f"the schema or grammar was not compiled within {TIMEOUT_S:g} s"
                yield request, OverloadedError(why)
