"""Tokens as bytes, which logprobs show and grammars match."""

import functools

from llguidance import LLTokenizer

from kvrelay.router.request.bodies import field_error


class Vocabulary:
    def __init__(self, definition: str, size: int, eos_token_id: int) -> None:
        """`definition` is the text of tokenizer.json."""
        self._tokens: LLTokenizer | None = None
        self._fault = ""
        try:
            self._tokens = LLTokenizer(definition, size, eos_token_id, slices=[])
        except ValueError as error:  # Such a model still serves every other request.
            self._fault = str(error)
        self.spell = functools.cache(self._spell)

    def require(self, param: str) -> LLTokenizer:
        if self._tokens is None:
            raise field_error(param, f"this model's tokens cannot be read as bytes ({self._fault})")
        return self._tokens

    def _spell(self, token: int) -> tuple[str, tuple[int, ...]]:
        """Its name and its bytes. Part of a character is named as OpenAI does."""
        data = self.require("logprobs").decode_bytes([token])
        try:
            return data.decode(), tuple(data)
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), tuple(data)
