"""Keeps outputs within a grammar, with llguidance. A thread of its own does the compiling."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvrelay.common.errors import InvalidRequestError, KvrelayError

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from kvrelay.engine.grammar_compiler import Compiler

_CACHED_GRAMMARS = 32
_MAX_ERROR_CHARS = 500  # It may quote the grammar, and it must fit in gRPC's trailers.


class Matcher:
    """One output's place in its grammar."""

    def __init__(self, matcher: "LLMatcher", end_tokens: list[int], vocab_size: int) -> None:
        self._matcher = matcher
        self._end_tokens = [token for token in end_tokens if token < vocab_size]
        self._vocab_size = vocab_size
        self.allowed: NDArray[np.bool_] = np.zeros(0, np.bool_)  # By token: may it come next?
        self.accepts = False  # Whether the output may end here.
        self.is_complete = False  # Whether it must.
        self.error = ""

    def advance(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        self.accepts = self._matcher.is_accepting()
        if self.accepts:  # llguidance offers its own end, but each request has its stop tokens.
            self.allowed[self._end_tokens] = False
        if self._matcher.is_error():
            self.error = _brief(self._matcher.get_error())
        elif not self.allowed.any():
            self.is_complete = self.accepts
            self.error = "" if self.accepts else "no token of this model can come next"


class Grammars:
    """Costs nothing until the first grammar comes."""

    def __init__(self, folder: Path, vocab_size: int, wake: Callable[[], None]) -> None:
        """Its thread calls `wake` whenever it has settled a future."""
        self._wake = wake
        self._path = folder / "tokenizer.json"
        self._vocab_size = vocab_size
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)  # Refusals too.
        self._lock = threading.Lock()
        self._orders: dict[Future[Matcher], tuple[str, list[int]]] = {}  # Oldest first.
        self._is_working = False

    def start(self, grammar: str, output_ids: list[int]) -> Future[Matcher]:
        """A matcher that has read `output_ids`, or a `KvrelayError`. It may be cancelled."""
        future: Future[Matcher] = Future()
        future.add_done_callback(self._forget)
        with self._lock:
            self._orders[future] = grammar, output_ids
            if not self._is_working:
                self._is_working = True
                threading.Thread(target=self._work, name="kv-grammar", daemon=True).start()
        return future

    def _forget(self, future: Future[Matcher]) -> None:
        with self._lock:
            self._orders.pop(future, None)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._orders:
                    self._is_working = False
                    return
                order = self._orders.pop(future := next(iter(self._orders)))
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(self._match(*order))
            except KvrelayError as error:
                future.set_exception(error)
            except BaseException as error:  # A panic in Rust is no Exception.
                future.set_exception(_refusal(f"{type(error).__name__}: {error}"))
            self._wake()

    def _match(self, grammar: str, output_ids: list[int]) -> Matcher:
        compiled = self._compiled(grammar)
        if isinstance(compiled, str):
            raise _refusal(compiled)
        end_tokens = self._compiler.tokenizer.eos_tokens
        matcher = Matcher(compiled.deep_copy(), end_tokens, self._vocab_size)
        matcher.advance(output_ids)
        if matcher.error or matcher.is_complete:
            raise _refusal(matcher.error or "it leaves no token to generate")
        return matcher

    def _compile(self, grammar: str) -> "LLMatcher | str":
        return self._compiler.compile(grammar)

    @functools.cached_property
    def _compiler(self) -> "Compiler":
        from kvrelay.engine.grammar_compiler import Compiler

        return Compiler(self._path, self._vocab_size)


def _refusal(why: str) -> InvalidRequestError:
    return InvalidRequestError(f"the schema or grammar cannot be used: {_brief(why)}")


def _brief(error: str) -> str:
    error = error.replace("<non-verbose/>", "").strip()
    return error.replace("NoExtensionBias", "no token can come next")[:_MAX_ERROR_CHARS]
