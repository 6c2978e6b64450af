"""Constrains outputs to a grammar, with llguidance."""

from pathlib import Path


class Grammars:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._path = folder / "tokenizer.json"
        self._vocab_size = vocab_size
