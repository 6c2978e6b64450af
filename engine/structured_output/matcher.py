"""Keeps outputs within a grammar, with llguidance. A thread of its own does the compiling."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvrelay.common.errors import GrammarError, KvrelayError

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from kvrelay.engine.structured_output.compiler import GrammarCompiler

_SLOW_MASK_S = 0.002  # A stream whose masks take longer does not run ahead in the overlapped loop.
_COST_FADE = 0.8  # What is left of `recent_cost_s` after each token.
_MAX_ERROR_CHARS = 500  # An error may quote the grammar, and must fit in gRPC's trailers.


class GrammarMatcher:
    """One output's position in its grammar, and the mask of the tokens that may come next."""

    def __init__(self, matcher: "LLMatcher", end_tokens: list[int], vocab_size: int) -> None:
        self._matcher = matcher
        self._end_tokens = [token for token in end_tokens if token < vocab_size]
        self._vocab_size = vocab_size
        self.allowed: NDArray[np.bool_] = np.zeros(0, np.bool_)  # By token: may it come next?
        self.accepts = False  # Whether the output may end here.
        self.is_complete = False  # Whether the output must end here.
        self.error = ""  # Why the grammar cannot go on, if it cannot.
        self.last_cost_s = 0.0  # CPU time of the last `advance`.
        self.recent_cost_s = 0.0  # The highest recent `last_cost_s`, fading with each token.

    @property
    def is_slow(self) -> bool:
        return self.recent_cost_s > _SLOW_MASK_S

    def advance(self, tokens: list[int]) -> None:
        """Reads new output tokens, and computes the mask for the token after them."""
        started_s = time.thread_time()
        self._matcher.consume_tokens(tokens)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        self.accepts = self._matcher.is_accepting()
        if self.accepts:
            # llguidance allows the tokenizer's end tokens here. The sampler allows the request's
            # own stop tokens in their place.
            self.allowed[self._end_tokens] = False
        if self._matcher.is_error():
            self.error = brief_error(self._matcher.get_error())
        elif not self.allowed.any():
            self.is_complete = self.accepts
            self.error = "" if self.accepts else "no token of this model can come next"
        self.last_cost_s = time.thread_time() - started_s
        self.recent_cost_s = max(self.last_cost_s, _COST_FADE * self.recent_cost_s)


class GrammarManager:
    """Makes a `GrammarMatcher` for each output, off the worker's loop.

    Its thread runs only while there are matchers to make.
    """

    def __init__(self, tokenizer: str, vocab_size: int, wake: Callable[[], None]) -> None:
        """`tokenizer` is the text of tokenizer.json. `wake` is called as each future ends."""
        self._wake = wake
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        # By grammar and then by API request: each future with its output so far. Grammars take
        # turns, and so do a grammar's requests, so a large request does not hold up another one.
        self._pending: dict[str, dict[Hashable, dict[Future[GrammarMatcher], list[int]]]] = {}
        self._is_working = False

    def index_vocabulary(self) -> None:
        """Indexes the tokenizer for llguidance, which holds the GIL for up to seconds.

        Call this before serving. Otherwise the first grammar would pause every stream.
        """
        # A model whose tokens llguidance cannot read still serves requests that have no grammar.
        with contextlib.suppress(KvrelayError, LookupError, ValueError):
            _ = self._compiler

    def start(
        self, grammar: str, output_ids: list[int], group: Hashable = None
    ) -> Future[GrammarMatcher]:
        """Queues a matcher that is to read `output_ids` first. The future may be cancelled.

        An unusable grammar fails the future with a `KvrelayError`.
        `group` is equal for the choices and prompts of one API request.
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
        matcher = GrammarMatcher(compiled, self._compiler.tokenizer.eos_tokens, self._vocab_size)
        matcher.advance(output_ids)
        if matcher.error or matcher.is_complete:
            raise _refusal(matcher.error or "it leaves no token to generate")
        return matcher

    @functools.cached_property
    def _compiler(self) -> "GrammarCompiler":
        from kvrelay.engine.structured_output.compiler import GrammarCompiler

        return GrammarCompiler(self._tokenizer, self._vocab_size)


def _refusal(why: str) -> GrammarError:
    return GrammarError(f"the schema or grammar cannot be used: {brief_error(why)}")


def brief_error(error: str) -> str:
    """One of llguidance's errors, shortened and reworded for the client."""
    error = error.replace("<non-verbose/>", "").strip()
    return error.replace("NoExtensionBias", "no token can come next")[:_MAX_ERROR_CHARS]
