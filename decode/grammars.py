"""Requests that wait for their grammar to be compiled. They hold no room and no page."""

from collections.abc import Callable, Iterator
from concurrent import futures

from kvrelay.common.errors import InvalidRequestError, KvrelayError, OverloadedError
from kvrelay.engine.grammar import Grammars, Matcher
from kvrelay.engine.request import Request

TIMEOUT_S = 20.0  # An idle loop notices when the compile in hand ends, which has its own deadline.


class GrammarQueue:
    """`--max-queued-requests` bounds it, since its requests count as waiting."""

    def __init__(self, grammars: Grammars | None, clock: Callable[[], float]) -> None:
        if grammars:
            grammars.index_vocabulary()
        self._grammars = grammars
        self._clock = clock
        self._waiting: dict[Request, tuple[futures.Future[Matcher], float]] = {}  # Oldest first.

    def open(self, request: Request, grammar: str) -> None:
        if self._grammars is None:
            raise InvalidRequestError("this worker's engine cannot follow a schema or grammar")
        future = self._grammars.start(grammar, request.output_ids)
        self._waiting[request] = future, self._clock() + TIMEOUT_S

    def close(self, request: Request) -> None:
        if waiting := self._waiting.pop(request, None):
            waiting[0].cancel()

    def poll(self) -> Iterator[tuple[Request, Matcher | KvrelayError]]:
        """Takes out the requests whose wait is over."""
        for request, (future, deadline_s) in list(self._waiting.items()):
            if future.done():
                self.close(request)
                error = future.exception()
                yield request, error if isinstance(error, KvrelayError) else future.result()
            elif self._clock() >= deadline_s:
                self.close(request)
                why = f"the schema or grammar was not compiled within {TIMEOUT_S:g} s"
                yield request, OverloadedError(why)
