"""Compiles grammars with llguidance, each after a trial in a process of its own.

llguidance's limits miss some: a long chain of `$ref` overflows its stack, and some patterns keep
it busy for minutes. A worker would die of the first, and a thread cannot be stopped in the second.
"""

import functools
import json
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvrelay.common.errors import KvrelayError, OverloadedError

_TRIAL_CPU_S = 1.0
_TRIAL_TIMEOUT_S = 15
_TRIAL_STACK_BYTES = 2 << 20  # Far less than a worker's threads have.
_BREATH_S = 0.05
# Its default fuel ends a step within about 0.1 s, and less would refuse honest schemas.
_LIMITS = LLParserLimits(verbose_errors=False)


class Compiler:
    def __init__(self, path: Path, vocab_size: int) -> None:
        """`path` is a tokenizer.json. It may have fewer tokens than the model, or more."""
        self._path = path
        self._vocab_size = vocab_size

    @functools.cached_property
    def tokenizer(self) -> LLTokenizer:
        text = self._path.read_text(encoding="utf-8")
        added = json.loads(text)["added_tokens"]
        special = [token["id"] for token in added if token["special"]]
        if not special:  # llguidance would take an ordinary token for the end of the output.
            raise ValueError("the model's tokenizer has no special token")
        size = max(self._vocab_size, *(token["id"] + 1 for token in added))
        # Both halves hold the GIL, so streams get a turn before each.
        time.sleep(_BREATH_S)
        plain = LLTokenizer(text, n_vocab=size, eos_token=special[0], slices=[])
        time.sleep(_BREATH_S)
        return plain.with_slices(LLTokenizer.general_slices())

    def compile(self, grammar: str) -> LLMatcher | str:
        """Or why the grammar is at fault."""
        tokenizer = self.tokenizer
        if not self._survives_trial(grammar):
            return "it is nested too deeply, or takes too long to compile"
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        return matcher.get_error() if matcher.is_error() else matcher

    def _survives_trial(self, grammar: str) -> bool:
        try:
            trial = subprocess.run(
                [sys.executable, "-P", "-m", __name__, str(self._path), str(self._vocab_size)],
                input=grammar.encode(),
                capture_output=True,
                timeout=_TRIAL_TIMEOUT_S,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            why = f"the schema or grammar could not be tried: {type(error).__name__}"
            raise OverloadedError(why) from error
        if trial.returncode > 0:
            why = trial.stderr.decode(errors="replace")[-300:]
            raise KvrelayError(f"the process that tries grammars failed: {why}")
        return trial.returncode == 0


def _try(compiler: Compiler, grammar: str) -> None:
    def compiles(tokenizer: LLTokenizer) -> bool:
        signal.setitimer(signal.ITIMER_PROF, _TRIAL_CPU_S)  # Its signal ends the process.
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        is_compiled = not matcher.is_error()
        matcher.compute_bitmask()
        signal.setitimer(signal.ITIMER_PROF, 0)
        return is_compiled

    # The model's tokenizer is slow to build, and only a grammar that names a <token> needs it.
    if not compiles(LLTokenizer("byte")) and "<" in grammar:
        compiles(compiler.tokenizer)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_TRIAL_STACK_BYTES)
    arguments = Compiler(Path(sys.argv[1]), int(sys.argv[2])), sys.stdin.buffer.read().decode()
    thread = threading.Thread(target=_try, args=arguments)
    thread.start()
    thread.join()
