"""Finds out whether a request's schemas can be enforced, before any worker is asked."""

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
from kvrelay.router.request.bodies import field_error

_REMEMBERED = 4096
_TIMEOUT_S = 30  # With the wait for other requests' schemas.
_QUICK_CPU_S = 0.1  # A usual schema takes a millisecond.


@dataclass
class SchemaRule:
    param: str  # The field that it came from.
    text: str  # One line of Lark.
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.digest = hashlib.sha256(self.text.encode()).digest()


class SchemaChecker:
    """Gives new schemas a short trial. Those that need longer wait in a second queue, so that
    usual schemas do not wait for their full trials.
    """

    def __init__(self) -> None:
        self._quick = _TrialQueue(GrammarTrials(cpu_s=_QUICK_CPU_S))
        self._full = _TrialQueue(GrammarTrials())

    async def check(self, rules: list[SchemaRule]) -> None:
        """Raises an error that names the field at fault."""
        if not rules:
            return
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                faults = await self._quick.find_errors(rules)
                if TOO_HARD in faults:
                    faults = await self._full.find_errors(rules)
        except TimeoutError:
            raise OverloadedError(f"the schema was not compiled within {_TIMEOUT_S} s") from None
        for rule, fault in zip(rules, faults, strict=True):
            if fault:
                raise field_error(rule.param, f"the schema cannot be enforced: {fault}")


@dataclass(eq=False)
class _Trial:
    key: bytes
    rules: list[SchemaRule]
    num_chars: int
    faults: Future[list[str]] = field(default_factory=Future)


class _TrialQueue:
    """Tries one request's schemas at a time, and remembers the outcomes, refusals included.

    Half of the time goes to the smallest waiting schemas, which are nearly always quick. The other
    half goes to the oldest, so that large schemas are not starved.
    """

    def __init__(self, trials: GrammarTrials) -> None:
        self._trials = trials
        self._thread = ThreadPoolExecutor(1, "schemas")
        self._lock = threading.Lock()
        # By all of a request's schemas, since they share the trial's time. Least recent first.
        self._outcomes: OrderedDict[bytes, list[str]] = OrderedDict()
        self._waiting: list[_Trial] = []  # Oldest first.
        self._owed_to_smallest_s = 0.0  # Time spent on the oldest, less that on the smallest.

    async def find_errors(self, rules: list[SchemaRule]) -> list[str]:
        key = hashlib.sha256(b"".join(rule.digest for rule in rules)).digest()
        if faults := self._recall(key):
            return faults
        trial = _Trial(key, rules, sum(len(rule.text) for rule in rules))
        with self._lock:
            self._waiting.append(trial)
        self._thread.submit(self._run_next)  # One call for each trial, though not in their order.
        return await asyncio.wrap_future(trial.faults)

    def _run_next(self) -> None:
        by_size = self._owed_to_smallest_s > 0
        with self._lock:
            trial = min(self._waiting, key=lambda t: t.num_chars) if by_size else self._waiting[0]
            self._waiting.remove(trial)
        if not trial.faults.set_running_or_notify_cancel():
            return
        started_s = time.monotonic()
        try:
            trial.faults.set_result(self._try(trial.key, trial.rules))
        except Exception as error:
            trial.faults.set_exception(error)
        took_s = time.monotonic() - started_s
        self._owed_to_smallest_s += -took_s if by_size else took_s

    def _recall(self, key: bytes) -> list[str] | None:
        with self._lock:
            if key in self._outcomes:
                self._outcomes.move_to_end(key)
            return self._outcomes.get(key)

    def _try(self, key: bytes, rules: list[SchemaRule]) -> list[str]:
        if faults := self._recall(key):  # A request ahead in the queue had the same schemas.
            return faults
        faults = self._trials.find_errors([f"start: {rule.text}" for rule in rules])
        # Only the first fault is reported, and the others would take memory.
        first = next((at for at, fault in enumerate(faults) if fault), None)
        faults = [_brief(fault) if at == first else "" for at, fault in enumerate(faults)]
        with self._lock:
            self._outcomes[key] = faults
            if len(self._outcomes) > _REMEMBERED:
                self._outcomes.popitem(last=False)
        return faults


def _brief(fault: str) -> str:
    """Without what refers to our grammar, which the client has never seen."""
    cause = re.split(r"\n\s*(?:\d+ \||<non-verbose/>)", fault)[0]
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
    return cause.replace("NoExtensionBias", "no text fits it")[:500] or "llguidance refused it"
