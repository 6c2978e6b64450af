"""Checks that a request's JSON schemas compile, before any worker gets the request.

A hostile schema can take very long to compile, so each request's schemas are compiled in a child
process with a limit on its CPU time. That is called a *trial* (common/grammar_trial.py).
"""

import asyncio
import hashlib
import re
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from kvrelay.common.errors import OverloadedError
from kvrelay.common.grammar_trial import TOO_HARD, GrammarTrials
from kvrelay.router.request.body.bodies import field_error
from kvrelay.router.workers.job import PlainConstraint

_MAX_CACHED_OUTCOMES = 4096
_TIMEOUT_S = 30  # This includes the wait behind other requests' schemas.
_QUICK_CPU_S = 0.1  # The first queue's CPU limit. A typical schema takes a millisecond.


@dataclass
class SchemaRule:
    """One JSON schema, regex or other constraint of a request, as a rule of its grammar."""

    param: str  # The request's field that held the schema.
    text: str  # The rule's right side, in Lark.
    fallback: str = ""  # A looser rule to use if `text` does not compile. Empty if none may be.
    plain: PlainConstraint | None = None  # The constraint as another engine's server takes it.
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.digest = hashlib.sha256(self.text.encode()).digest()


class SchemaChecker:
    """Compiles the schemas of a router's requests, in two queues.

    New schemas get a trial with a short time limit. Schemas that need longer move to the second
    queue, so that ordinary schemas never wait behind slow ones.
    """

    def __init__(self) -> None:
        self._quick = _TrialQueue(GrammarTrials(cpu_s=_QUICK_CPU_S))
        self._full = _TrialQueue(GrammarTrials())

    async def check(self, rules: list[SchemaRule]) -> list[SchemaRule]:
        """Raise an error that names the field if a schema cannot be enforced.

        Return the rules that the grammar must replace with their fallbacks.
        """
        if not rules:
            return []
        loosened: list[SchemaRule] = []
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                errors = await self._find_errors(rules)
                if any(rule.fallback and error for rule, error in zip(rules, errors, strict=True)):
                    loosened = [rule for rule in rules if rule.fallback]
                    rules = [SchemaRule(rule.param, rule.fallback or rule.text) for rule in rules]
                    errors = await self._find_errors(rules)
        except TimeoutError:
            raise OverloadedError(f"the schema was not compiled within {_TIMEOUT_S} s") from None
        for rule, message in zip(rules, errors, strict=True):
            if message:
                kind = "schema" if rule.text.startswith("%json") else "grammar"
                raise field_error(rule.param, f"the {kind} cannot be enforced: {message}")
        return loosened

    async def _find_errors(self, rules: list[SchemaRule]) -> list[str]:
        errors = await self._quick.find_errors(rules)
        return await self._full.find_errors(rules) if TOO_HARD in errors else errors


@dataclass(eq=False)
class _SchemaTrial:
    """One request's schemas, waiting to be compiled together."""

    key: bytes
    rules: list[SchemaRule]
    num_chars: int
    errors: Future[list[str]] = field(default_factory=Future)


class _TrialQueue:
    """Tries one request's schemas at a time, and remembers the outcomes, refusals included.

    Half of the time goes to the smallest waiting schemas, which are nearly always quick. The other
    half goes to the oldest, so that large schemas are not starved.
    """

    def __init__(self, trials: GrammarTrials) -> None:
        self._trials = trials
        self._thread = ThreadPoolExecutor(1, "schemas")
        self._lock = threading.Lock()
        # An LRU cache. Its key covers all of a request's schemas, since they share a time limit.
        self._outcomes: OrderedDict[bytes, list[str]] = OrderedDict()
        self._waiting: list[_SchemaTrial] = []  # Oldest first.
        # The time spent on trials that were picked for being oldest, minus the time spent on trials
        # that were picked for being smallest. While it is positive, the smallest goes next.
        self._owed_to_smallest_s = 0.0

    async def find_errors(self, rules: list[SchemaRule]) -> list[str]:
        """Return an error message for the first rule that fails, and "" for every other rule."""
        key = hashlib.sha256(b"".join(rule.digest for rule in rules)).digest()
        if errors := self._cached_outcome(key):
            return errors
        trial = _SchemaTrial(key, rules, sum(len(rule.text) for rule in rules))
        with self._lock:
            self._waiting.append(trial)
        self._thread.submit(self._run_next)  # It runs one waiting trial, not always this one.
        return await asyncio.wrap_future(trial.errors)

    def _run_next(self) -> None:
        by_size = self._owed_to_smallest_s > 0
        with self._lock:
            trial = min(self._waiting, key=lambda t: t.num_chars) if by_size else self._waiting[0]
            self._waiting.remove(trial)
        if not trial.errors.set_running_or_notify_cancel():
            return
        started_s = time.monotonic()
        try:
            trial.errors.set_result(self._compile(trial.key, trial.rules))
        except Exception as error:
            trial.errors.set_exception(error)
        took_s = time.monotonic() - started_s
        self._owed_to_smallest_s += -took_s if by_size else took_s

    def _cached_outcome(self, key: bytes) -> list[str] | None:
        with self._lock:
            if key in self._outcomes:
                self._outcomes.move_to_end(key)
            return self._outcomes.get(key)

    def _compile(self, key: bytes, rules: list[SchemaRule]) -> list[str]:
        # A request ahead in the queue may have had the same schemas.
        if errors := self._cached_outcome(key):
            return errors
        errors = self._trials.find_errors([f"start: {rule.text}" for rule in rules])
        # Only the first error is ever reported, so the cache does not keep the others.
        first = next((at for at, message in enumerate(errors) if message), None)
        errors = [
            _error_for_client(message) if at == first else "" for at, message in enumerate(errors)
        ]
        with self._lock:
            self._outcomes[key] = errors
            if len(self._outcomes) > _MAX_CACHED_OUTCOMES:
                self._outcomes.popitem(last=False)
        return errors


def _error_for_client(message: str) -> str:
    """llguidance's error without its quotes of our grammar, which the client has never seen."""
    cause = re.split(r"\n\s*(?:\d+ \||<non-verbose/>)", message)[0]
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
    return cause.replace("NoExtensionBias", "no text fits it")[:500] or "llguidance refused it"
