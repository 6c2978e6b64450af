"""Compiles grammars in a child process first, so that a harmful one cannot stop a server.

llguidance's own limits miss some grammars. A long chain of `$ref` overflows its stack, which would
kill a router or a worker. Some patterns keep it busy for minutes, and a thread cannot be
interrupted. A *trial* compiles one list of grammars under a limit on CPU time. The child process
runs one trial after another, and is replaced when a grammar kills it.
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

MAX_CPU_S = 1.0  # The CPU time that all the grammars of one trial may take together.
TOO_HARD = f"it is nested too deeply, or takes too long to compile (over {MAX_CPU_S:g} s)"

_TIMEOUT_S = 15
# The child's stack is far smaller than that of a worker's threads, so a grammar that passes its
# trial cannot overflow a worker's stack.
_STACK_BYTES = 2 << 20
# The signals that a grammar can cause: the CPU timer, a stack overflow (SIGBUS on macOS), and a
# failed allocation.
_SIGNALS_OF_A_HARD_GRAMMAR = (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
# Keep llguidance's default work limit ("fuel"), which stops the work on one token within about 0.1
# s. A lower limit would refuse ordinary schemas.
_LIMITS = LLParserLimits(verbose_errors=False)


class TokenizerDefinition(NamedTuple):
    """What llguidance needs to know of a model's vocabulary."""

    definition: str  # The text of tokenizer.json.
    # The number of the model's logits. The tokenizer may have fewer tokens, or more.
    vocab_size: int


def build_llguidance_tokenizer(tokens: TokenizerDefinition) -> LLTokenizer:
    added = json.loads(tokens.definition)["added_tokens"]
    special = [token["id"] for token in added if token["special"]]
    if not special:  # llguidance would then treat an ordinary token as the end of the output.
        raise ValueError("the model's tokenizer has no special token")
    size = max(tokens.vocab_size, *(token["id"] + 1 for token in added))
    return LLTokenizer(tokens.definition, n_vocab=size, eos_token=special[0])


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)


class GrammarTrials:
    """Checks grammars in a child process that it owns. Use it from one thread at a time.

    The child process starts at the first trial.
    """

    def __init__(self, tokens: TokenizerDefinition | None = None, cpu_s: float = MAX_CPU_S) -> None:
        """Without `tokens`, a grammar that names a special token, as `<name>`, gets an error."""
        self._tokens = tokens or TokenizerDefinition("", 0)
        self._cpu_s = cpu_s
        self._child: _TrialProcess | None = None

    def find_errors(self, grammars: list[str]) -> list[str]:
        """Return each grammar's error message, or "" for a good grammar.

        If a grammar kills the child process, that grammar and all later ones get `TOO_HARD`.
        """
        messages = [json.dumps(grammars).encode()]
        if self._child is None or self._child.process.poll() is not None:
            self._child = _TrialProcess(self._cpu_s, self._tokens.vocab_size)
            messages.insert(0, self._tokens.definition.encode())
        errors = self._child.exchange(messages, len(grammars))
        if len(errors) < len(grammars):
            _check_grammar_is_to_blame(self._child.process.returncode)
        return errors + [TOO_HARD] * (len(grammars) - len(errors))


def _check_grammar_is_to_blame(status: int) -> None:
    """Raise unless the child's exit status is one that a grammar can cause."""
    if status >= 0:
        raise KvrelayError(f"the process that tries grammars exited with {status}. See the log.")
    if -status not in _SIGNALS_OF_A_HARD_GRAMMAR:
        raise OverloadedError(
            "the schema or grammar could not be tried: "
            f"the process that tries it was killed, or took over {_TIMEOUT_S} s"
        )


class _TrialProcess:
    """A handle on the child process, which ends when this object is collected or we exit."""

    def __init__(self, cpu_s: float, vocab_size: int) -> None:
        try:
            self._connection, child_end = Pipe()
            with child_end:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(cpu_s), str(vocab_size)],
                    stdin=child_end.fileno(),
                    stdout=subprocess.DEVNULL,
                    # Keep Ctrl-C from the child: it starts a drain, which may still need trials.
                    start_new_session=True,
                )
        except OSError as error:
            raise OverloadedError(f"the schema or grammar could not be tried: {error}") from error
        self._end = weakref.finalize(self, _end_child, self.process, self._connection)

    def exchange(self, messages: list[bytes], num_replies: int) -> list[str]:
        """Send `messages`, and return the replies: fewer than asked only if the child ended."""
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
    """The child's loop: receive a list of grammars, and reply with each one's error or ""."""
    tokens = TokenizerDefinition(parent.recv_bytes().decode(), vocab_size)
    model_tokenizer = functools.cache(lambda: build_llguidance_tokenizer(tokens))
    byte_tokenizer = LLTokenizer("byte")
    while True:
        grammars = json.loads(parent.recv_bytes())
        # When the timer expires, SIGPROF ends this process.
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        for number, grammar in enumerate(grammars, 1):
            matcher = compile_grammar(byte_tokenizer, grammar)
            # The model's tokenizer is slow to build, and only a grammar that names a special token
            # needs it. Building it does not count against the trial's CPU time.
            if matcher.is_error() and tokens.definition and "<" in grammar:
                left_s, _ = signal.setitimer(signal.ITIMER_PROF, 0)
                tokenizer = model_tokenizer()
                signal.setitimer(signal.ITIMER_PROF, left_s)
                matcher = compile_grammar(tokenizer, grammar)
            if not matcher.is_error():
                matcher.compute_bitmask()
            error_message = matcher.get_error()
            del matcher  # Freeing a large matcher takes time, which must count against this trial.
            # Stop the timer first: after the last reply, the parent expects a live child.
            if number == len(grammars):
                signal.setitimer(signal.ITIMER_PROF, 0)
            parent.send_bytes(error_message.encode())


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    given = Connection(0), float(sys.argv[1]), int(sys.argv[2])
    with contextlib.suppress(EOFError, ConnectionError):  # The parent has ended.
        ThreadPoolExecutor(1).submit(_serve_trials, *given).result()
