"""Compiles grammars with llguidance."""

import functools

from llguidance import LLMatcher

from kvrelay.common.grammar_trial import (
    TOO_HARD,
    GrammarTrials,
    TokenizerDefinition,
    build_llguidance_tokenizer,
    compile_grammar,
)
from kvrelay.common.machine import usable_cores
from kvrelay.engine.structured_output.batch import MaskBatcher

_MAX_CACHED_TRIALS = 32
_MAX_MASK_THREADS = 16


class GrammarCompiler:
    """Compiles grammars for one tokenizer.

    Each grammar is first tried in a child process, where one that takes too much time or memory
    cannot harm the worker.
    """

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        """Indexes the text of tokenizer.json, which may hold the GIL for seconds."""
        if not tokenizer_json:
            raise ValueError("the decode worker's model folder has no tokenizer.json")
        definition = TokenizerDefinition(tokenizer_json, vocab_size)
        self.tokenizer = build_llguidance_tokenizer(definition)
        num_threads = min(usable_cores(), _MAX_MASK_THREADS)
        self.batcher = MaskBatcher(self.tokenizer.vocab_size, num_threads)
        trials = GrammarTrials(definition)
        self._is_too_hard = functools.lru_cache(_MAX_CACHED_TRIALS)(
            lambda grammar: trials.find_errors([grammar]) == [TOO_HARD]
        )

    def compile(self, grammar: str) -> LLMatcher | str:
        """Returns a new matcher, or a message that says what is wrong with the grammar.

        Matchers are never cached. Even a `deep_copy` shares its lexer's budget of states and its
        error with the original, so one output could make the grammar fail for all others.
        """
        if self._is_too_hard(grammar):
            return TOO_HARD
        matcher = compile_grammar(self.tokenizer, grammar)
        return matcher.get_error() if matcher.is_error() else matcher
