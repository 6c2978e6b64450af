"""Finds out whether a request's schemas can be enforced, before any worker is asked."""

import asyncio
import hashlib
import re
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from kvrelay.common.errors import OverloadedError
from kvrelay.common.grammar_trial import find_faults
from kvrelay.router.schemas import refusal

_REMEMBERED = 4096
_TIMEOUT_S = 30  # With the wait for other requests' schemas.


@dataclass
class SchemaRule:
    param: str  # The field that it came from.
    text: str  # One line of Lark.
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.digest = hashlib.sha256(self.text.encode()).digest()


class SchemaChecks:
    def __init__(self) -> None:
        self._passed: OrderedDict[bytes, None] = OrderedDict()
        self._threads = ThreadPoolExecutor(1, "schemas")

    async def check(self, rules: list[SchemaRule]) -> None:
        """Raises an error that names the field at fault."""
        if all(rule.digest in self._passed for rule in rules):
            return
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                await asyncio.get_running_loop().run_in_executor(self._threads, self._try, rules)
        except TimeoutError:
            raise OverloadedError(f"the schema was not compiled within {_TIMEOUT_S} s") from None

    def _try(self, rules: list[SchemaRule]) -> None:
        # Requests that were ahead in the queue may have had the same ones.
        if not (new := [rule for rule in rules if rule.digest not in self._passed]):
            return
        faults = find_faults([f"start: {rule.text}" for rule in new])
        for rule, fault in zip(new, faults, strict=True):
            if fault:
                raise refusal(rule.param, f"the schema cannot be enforced: {_brief(fault)}")
            self._passed[rule.digest] = None
            if len(self._passed) > _REMEMBERED:
                self._passed.popitem(last=False)


def _brief(fault: str) -> str:
    """Without what refers to our grammar, which the client has never seen."""
    cause = re.split(r"\n\s*(?:\d+ \||<non-verbose/>)", fault)[0]
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
    return cause.replace("NoExtensionBias", "no text fits it")[:500]
