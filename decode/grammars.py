"""Starts the compilation of requests' grammars, and tells when each request's wait is over.

A request with a JSON schema or grammar needs a *matcher*: the object that follows its output
through the compiled grammar, and says which tokens may come next.
"""

import hashlib
from collections.abc import Callable, Sequence

from kvrelay.common.errors import InvalidRequestError, KvrelayError, OverloadedError
from kvrelay.decode.record import DecodeRecord, PendingMatcher
from kvrelay.engine.scheduler.request import Request
from kvrelay.engine.structured_output.manager import GrammarManager
from kvrelay.engine.structured_output.matcher import GrammarMatcher

# A request fails once this long has passed with no matcher being made for its grammar. An idle
# loop notices the timeout when the current compilation ends, which has a deadline of its own.
TIMEOUT_S = 20.0


class GrammarPoller:
    """Watches the background compilation of grammars for the decode role, and applies a timeout.

    The requests that wait here count as queued, so `--max-queued-requests` bounds their number.
    """

    def __init__(self, grammars: GrammarManager | None, clock: Callable[[], float]) -> None:
        if grammars:
            grammars.index_vocabulary()
        self._grammars = grammars
        self._clock = clock
        # When a matcher was last finished for each grammar, by the grammar's digest.
        self._last_progress_s: dict[bytes, float] = {}

    def start(self, request: Request, grammar: str) -> PendingMatcher:
        """Starts to build a matcher that has read the request's earlier output tokens."""
        if self._grammars is None:
            raise InvalidRequestError("this worker's engine cannot follow a schema or grammar")
        future = self._grammars.start(grammar, request.output_ids, request.group)
        return PendingMatcher(future, hashlib.sha256(grammar.encode()).digest(), self._clock())

    def poll(
        self, records: Sequence[DecodeRecord]
    ) -> list[tuple[DecodeRecord, GrammarMatcher | KvrelayError]]:
        """Returns the `records` whose wait is over, each with its matcher or with an error.

        Each output needs a matcher of its own, so a large batch may take longer than `TIMEOUT_S`.
        Every matcher that is made restarts the timeout of the requests with the same grammar.
        """
        now_s = self._clock()
        outcomes: list[tuple[DecodeRecord, GrammarMatcher | KvrelayError]] = []
        unfinished: dict[DecodeRecord, PendingMatcher] = {}
        for record in records:
            pending = record.pending_matcher
            assert pending is not None
            if pending.future.done():
                self._last_progress_s[pending.grammar_digest] = now_s
                outcomes.append((record, _outcome_of(pending)))
            else:
                unfinished[record] = pending
        awaited = {pending.grammar_digest for pending in unfinished.values()}
        self._last_progress_s = {
            digest: at_s
            for digest, at_s in self._last_progress_s.items()
            if digest in awaited and now_s < at_s + TIMEOUT_S
        }
        for record, pending in unfinished.items():
            is_progressing = pending.grammar_digest in self._last_progress_s
            if now_s >= pending.since_s + TIMEOUT_S and not is_progressing:
                why = f"the schema or grammar was not compiled within {TIMEOUT_S:g} s"
                outcomes.append((record, OverloadedError(why)))
        return outcomes


def _outcome_of(pending: PendingMatcher) -> GrammarMatcher | KvrelayError:
    try:
        return pending.future.result()
    except KvrelayError as error:
        return error
