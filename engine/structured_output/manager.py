"""Compiles requests' grammars into matchers, on a thread of its own."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from kvrelay.common.errors import GrammarError, KvrelayError
from kvrelay.engine.structured_output.matcher import GrammarMatcher, brief_error

if TYPE_CHECKING:
    from kvrelay.engine.structured_output.compiler import GrammarCompiler


class GrammarManager:
    """Makes a `GrammarMatcher` for each output, without blocking the worker's loop.

    Its thread runs only while there are matchers to make.
    """

    def __init__(self, tokenizer_json: str, vocab_size: int, wake: Callable[[], None]) -> None:
        """`wake` wakes the worker's loop. It is called each time a matcher is ready or fails."""
        self._wake = wake
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        # Maps a grammar, then an API request's `group`, then a future, to the output tokens that
        # the future's matcher must read first. Grammars are served round-robin, and so are each
        # grammar's groups, so an API request with many outputs does not hold up another one.
        self._pending: dict[str, dict[Hashable, dict[Future[GrammarMatcher], list[int]]]] = {}
        self._is_working = False

    def index_vocabulary(self) -> None:
        """Indexes the tokenizer for llguidance, which holds the GIL for up to seconds.

        Call this before serving. Otherwise the first grammar would pause every running request.
        """
        # A model whose tokens llguidance cannot read still serves requests that have no grammar.
        with contextlib.suppress(KvrelayError, LookupError, ValueError):
            _ = self._compiler  # The first access builds the compiler, which does the indexing.

    def start(
        self, grammar: str, output_ids: list[int], group: Hashable = None
    ) -> Future[GrammarMatcher]:
        """Starts making a matcher that has already consumed `output_ids`, the output so far.

        The future may be cancelled. An unusable grammar fails it with a `KvrelayError`. `group` is
        equal for all the outputs of one API request.
        """
        future: Future[GrammarMatcher] = Future()
        future.add_done_callback(functools.partial(self._forget, grammar, group))
        with self._lock:
            self._pending.setdefault(grammar, {}).setdefault(group, {})[future] = output_ids
            if not self._is_working:
                self._is_working = True
                threading.Thread(target=self._work, name="kv-grammar", daemon=True).start()
        return future

    def _forget(self, grammar: str, group: Hashable, future: Future[GrammarMatcher]) -> None:
        """Removes a finished or cancelled future, and sends its grammar and group to the back."""
        with self._lock:
            groups = self._pending.pop(grammar, {})
            futures = groups.pop(group, {})
            futures.pop(future, None)
            if futures:
                groups[group] = futures
            if groups:
                self._pending[grammar] = groups

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._pending:
                    self._is_working = False
                    return
                grammar, groups = next(iter(self._pending.items()))
                group, futures = next(iter(groups.items()))
                future, output_ids = next(iter(futures.items()))
            if future.set_running_or_notify_cancel():
                self._resolve(future, grammar, output_ids)
                self._wake()
            else:
                self._forget(grammar, group, future)

    def _resolve(self, future: Future[GrammarMatcher], grammar: str, output_ids: list[int]) -> None:
        try:
            future.set_result(self._match(grammar, output_ids))
        except KvrelayError as error:
            future.set_exception(error)
        except BaseException as error:  # A panic in llguidance's Rust code is not an Exception.
            future.set_exception(_refusal(f"{type(error).__name__}: {error}"))

    def _match(self, grammar: str, output_ids: list[int]) -> GrammarMatcher:
        compiled = self._compiler.compile(grammar)
        if isinstance(compiled, str):
            raise _refusal(compiled)
        end_tokens, batcher = self._compiler.tokenizer.eos_tokens, self._compiler.batcher
        matcher = GrammarMatcher(compiled, end_tokens, self._vocab_size, batcher)
        matcher.advance(output_ids)
        if matcher.error or matcher.is_complete:
            raise _refusal(matcher.error or "it leaves no token to generate")
        return matcher

    @functools.cached_property
    def _compiler(self) -> "GrammarCompiler":
        from kvrelay.engine.structured_output.compiler import GrammarCompiler

        return GrammarCompiler(self._tokenizer_json, self._vocab_size)


def _refusal(why: str) -> GrammarError:
    return GrammarError(f"the schema or grammar cannot be used: {brief_error(why)}")
