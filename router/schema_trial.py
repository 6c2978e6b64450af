"""A process that compiles grammars, one for each line that it reads, and prints their faults."""

import json
import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

CPU_S = 1.0  # For all of them together.
_STACK_BYTES = 2 << 20


def _compile_each(grammars: list[str]) -> None:
    tokenizer, limits = LLTokenizer("byte"), LLParserLimits(verbose_errors=False)
    signal.setitimer(signal.ITIMER_PROF, CPU_S)  # Its signal ends the process.
    for grammar in grammars:
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()
        print(json.dumps(matcher.get_error()), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile_each, args=[list(sys.stdin)]).start()
