"""Compiles grammars with llguidance, each after a trial in a process of its own."""

import functools
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from kvrelay.common.grammar_trial import TOO_HARD, compile_grammar, find_faults, load_tokenizer


class Compiler:
    def __init__(self, path: Path, vocab_size: int) -> None:
        """`path` is a tokenizer.json."""
        self._tokens = path, vocab_size

    @functools.cached_property
    def tokenizer(self) -> LLTokenizer:
        return load_tokenizer(*self._tokens)

    def compile(self, grammar: str) -> LLMatcher | str:
        """Or why the grammar is at fault."""
        tokenizer = self.tokenizer
        if find_faults([grammar], self._tokens) == [TOO_HARD]:
            return TOO_HARD
        matcher = compile_grammar(tokenizer, grammar)
        return matcher.get_error() if matcher.is_error() else matcher
