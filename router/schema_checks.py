"""Finds out whether a request's schemas can be enforced, before any worker is asked.

They are compiled in another process: a long chain of `$ref` overflows llguidance's stack, and
some patterns keep it busy for minutes.
"""

import asyncio
import hashlib
import json
import re
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from kvrelay.common.errors import OverloadedError
from kvrelay.router import schema_trial
from kvrelay.router.schemas import refusal

_REMEMBERED = 4096
_TIMEOUT_S = 30
_TOO_HARD = f"it is nested too deeply, or takes over {schema_trial.CPU_S:g} s to compile"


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
        if any(rule.digest not in self._passed for rule in rules):
            await asyncio.get_running_loop().run_in_executor(self._threads, self._try, rules)

    def _try(self, rules: list[SchemaRule]) -> None:
        # Requests that were ahead in the queue may have had the same ones.
        if not (new := [rule for rule in rules if rule.digest not in self._passed]):
            return
        for rule, fault in zip(new, [*_faults(new), _TOO_HARD], strict=False):
            if fault:
                raise refusal(rule.param, f"the schema cannot be enforced: {_brief(fault)}")
            self._passed[rule.digest] = None
            if len(self._passed) > _REMEMBERED:
                self._passed.popitem(last=False)


def _faults(rules: list[SchemaRule]) -> list[str]:
    """One for each rule, up to that at which the process died."""
    command = [sys.executable, "-P", "-m", schema_trial.__name__]
    lines = "".join(f"start: {rule.text}\n" for rule in rules)
    try:
        trial = subprocess.run(
            command, input=lines, capture_output=True, text=True, timeout=_TIMEOUT_S, check=False
        )
        if trial.returncode > 0:
            raise OSError(trial.stderr[-300:])
    except (OSError, subprocess.TimeoutExpired) as error:
        raise OverloadedError(f"the schema could not be tried: {error}") from error
    return list(map(json.loads, trial.stdout.splitlines()))


def _brief(fault: str) -> str:
    """Without what refers to our grammar, which the client has never seen."""
    cause = re.split(r"\n\s*(?:\d+ \||<non-verbose/>)", fault)[0]
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
    return cause.replace("NoExtensionBias", "no text fits it")[:500]
