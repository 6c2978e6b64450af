"""Tries grammars in a child process, before a router or a worker relies on them.

llguidance's limits miss some grammars: a long chain of `$ref` overflows its stack, and some
patterns keep it busy for minutes. A program would die of the first, and a thread cannot be stopped
in the second. The child serves one trial after another, and is replaced when a grammar kills it.
"""

import contextlib
import functools
import json
import resource
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvrelay.common.errors import KvrelayError, OverloadedError

MAX_CPU_S = 1.0  # For all the grammars of a trial together.
TOO_HARD = f"it is nested too deeply, or takes too long to compile (over {MAX_CPU_S:g} s)"

_TIMEOUT_S = 15
_STACK_BYTES = 2 << 20  # Far less than a worker's threads have.
# The CPU timer, a stack overflow (SIGBUS on macOS), and a failed allocation.
_SIGNALS_OF_A_HARD_GRAMMAR = (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
# The default fuel ends a step within about 0.1 s, and less would refuse honest schemas.
_LIMITS = LLParserLimits(verbose_errors=False)


class TokenizerDefinition(NamedTuple):
    definition: str  # The text of tokenizer.json.
    vocab_size: int  # The model's. The tokenizer may have fewer tokens, or more.


def build_llguidance_tokenizer(tokens: TokenizerDefinition) -> LLTokenizer:
    added = json.loads(tokens.definition)["added_tokens"]
    special = [token["id"] for token in added if token["special"]]
    if not special:  # llguidance would take an ordinary token for the end of the output.
        raise ValueError("the model's tokenizer has no special token")
    size = max(tokens.vocab_size, *(token["id"] + 1 for token in added))
    return LLTokenizer(tokens.definition, n_vocab=size, eos_token=special[0])


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)


class GrammarTrials:
    """Owns the child process, which starts at the first trial. Use it from one thread at a time."""

    def __init__(self, tokens: TokenizerDefinition | None = None, cpu_s: float = MAX_CPU_S) -> None:
        """Without `tokens`, a grammar that names a <token> is at fault."""
        self._tokens = tokens or TokenizerDefinition("", 0)
        self._cpu_s = cpu_s
        self._child: _TrialProcess | None = None

    def find_errors(self, grammars: list[str]) -> list[str]:
        """Returns each grammar's fault, or "". From one that kills the child on: `TOO_HARD`."""
        messages = [json.dumps(grammars).encode()]
        if self._child is None or self._child.process.poll() is not None:
            self._child = _TrialProcess(self._cpu_s, self._tokens.vocab_size)
            messages.insert(0, self._tokens.definition.encode())
        faults = self._child.exchange(messages, len(grammars))
        if len(faults) < len(grammars):
            _check_grammar_is_to_blame(self._child.process.returncode)
        return faults + [TOO_HARD] * (len(grammars) - len(faults))


def _check_grammar_is_to_blame(status: int) -> None:
    if status >= 0:
        raise KvrelayError(f"the process that tries grammars exited with {status}. See the log.")
    if -status not in _SIGNALS_OF_A_HARD_GRAMMAR:
        raise OverloadedError(
            "the schema or grammar could not be tried: "
            f"the process that tries it was killed, or took over {_TIMEOUT_S} s"
        )


class _TrialProcess:
    """The child process. It ends when this object is collected, or when its parent dies."""

    def __init__(self, cpu_s: float, vocab_size: int) -> None:
        try:
            self._connection, theirs = Pipe()
            with theirs:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(cpu_s), str(vocab_size)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C starts a drain, which may still need trials.
                )
        except OSError as error:
            raise OverloadedError(f"the schema or grammar could not be tried: {error}") from error
        self._end = weakref.finalize(self, _end_child, self.process, self._connection)

    def exchange(self, messages: list[bytes], num_replies: int) -> list[str]:
        """Returns fewer replies only if the process has ended."""
        replies: list[str] = []
        deadline = threading.Timer(_TIMEOUT_S, self.process.kill)
        deadline.daemon = True
        deadline.start()
        try:
            for message in messages:
                self._connection.send_bytes(message)
            while len(replies) < num_replies:
                replies.append(self._connection.recv_bytes().decode())
        except (EOFError, OSError):
            self.process.wait()
            self._end()
        finally:
            deadline.cancel()
        return replies


def _end_child(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    connection.close()
    process.kill()
    process.wait()


def _serve_trials(parent: Connection, cpu_s: float, vocab_size: int) -> None:
    tokens = TokenizerDefinition(parent.recv_bytes().decode(), vocab_size)
    model_tokenizer = functools.cache(lambda: build_llguidance_tokenizer(tokens))
    byte_tokenizer = LLTokenizer("byte")
    while True:
        grammars = json.loads(parent.recv_bytes())
        signal.setitimer(signal.ITIMER_PROF, cpu_s)  # Its signal ends the process.
        for number, grammar in enumerate(grammars, 1):
            matcher = compile_grammar(byte_tokenizer, grammar)
            # The model's tokenizer is slow to build, and only a grammar with a <token> needs it.
            if matcher.is_error() and tokens.definition and "<" in grammar:
                left_s, _ = signal.setitimer(signal.ITIMER_PROF, 0)
                tokenizer = model_tokenizer()
                signal.setitimer(signal.ITIMER_PROF, left_s)
                matcher = compile_grammar(tokenizer, grammar)
            if not matcher.is_error():
                matcher.compute_bitmask()
            fault = matcher.get_error()
            del matcher  # Freeing a large one takes time, which belongs to this trial.
            if number == len(grammars):  # The last reply promises a child that stays alive.
                signal.setitimer(signal.ITIMER_PROF, 0)
            parent.send_bytes(fault.encode())


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    given = Connection(0), float(sys.argv[1]), int(sys.argv[2])
    with contextlib.suppress(EOFError, ConnectionError):  # The parent has ended.
        ThreadPoolExecutor(1).submit(_serve_trials, *given).result()
