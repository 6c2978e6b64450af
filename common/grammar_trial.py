"""Tries grammars in a process of their own, before a router or a worker relies on them.

llguidance's limits miss some: a long chain of `$ref` overflows its stack, and some patterns keep
it busy for minutes. A program would die of the first, and a thread cannot be stopped in the second.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvrelay.common.checkpoint import read_text
from kvrelay.common.errors import KvrelayError, OverloadedError

_CPU_S = 1.0  # For all the grammars of a trial together.
_TIMEOUT_S = 15
_STACK_BYTES = 2 << 20  # Far less than a worker's threads have.
_BREATH_S = 0.05
# Its default fuel ends a step within about 0.1 s, and less would refuse honest schemas.
_LIMITS = LLParserLimits(verbose_errors=False)
TOO_HARD = f"it is nested too deeply, or takes too long to compile (over {_CPU_S:g} s)"

ModelTokens = tuple[Path, int]  # A tokenizer.json, and the model's own number of tokens.


def load_tokenizer(path: Path, vocab_size: int) -> LLTokenizer:
    """It may have fewer tokens than the model, or more."""
    text = read_text(path)
    added = json.loads(text)["added_tokens"]
    special = [token["id"] for token in added if token["special"]]
    if not special:  # llguidance would take an ordinary token for the end of the output.
        raise ValueError("the model's tokenizer has no special token")
    size = max(vocab_size, *(token["id"] + 1 for token in added))
    # Both halves hold the GIL, so streams get a turn before each.
    time.sleep(_BREATH_S)
    plain = LLTokenizer(text, n_vocab=size, eos_token=special[0], slices=[])
    time.sleep(_BREATH_S)
    return plain.with_slices(LLTokenizer.general_slices())


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)


def find_faults(grammars: list[str], tokens: ModelTokens | None = None) -> list[str]:
    """One for each grammar, and empty if it has none. `TOO_HARD` from where the process died."""
    try:
        trial = subprocess.run(
            [sys.executable, "-P", "-m", __name__, *map(str, tokens or ())],
            input=json.dumps(grammars).encode(),
            capture_output=True,
            timeout=_TIMEOUT_S,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        why = f"the schema or grammar could not be tried: {type(error).__name__}"
        raise OverloadedError(why) from error
    if trial.returncode > 0:
        why = trial.stderr.decode(errors="replace")[-300:]
        raise KvrelayError(f"the process that tries grammars failed: {why}")
    faults: list[str] = list(map(json.loads, trial.stdout.splitlines()))
    return faults + [TOO_HARD] * (len(grammars) - len(faults))


def _print_faults(grammars: list[str], tokens: ModelTokens | None) -> None:
    on_bytes = LLTokenizer("byte")
    signal.setitimer(signal.ITIMER_PROF, _CPU_S)  # Its signal ends the process.
    for grammar in grammars:
        matcher = compile_grammar(on_bytes, grammar)
        # The model's tokenizer is slow to build, and only a grammar that names a <token> needs it.
        if matcher.is_error() and tokens and "<" in grammar:
            left_s, _ = signal.setitimer(signal.ITIMER_PROF, 0)
            tokenizer = load_tokenizer(*tokens)
            signal.setitimer(signal.ITIMER_PROF, left_s)
            matcher = compile_grammar(tokenizer, grammar)
        if not matcher.is_error():
            matcher.compute_bitmask()
        print(json.dumps(matcher.get_error()), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    given = (Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[1:] else None
    ThreadPoolExecutor(1).submit(_print_faults, json.load(sys.stdin), given).result()
