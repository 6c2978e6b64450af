"""The bytes of each token, which logprobs show and grammars match."""

import functools

from llguidance import LLTokenizer

from kvrelay.common.errors import InvalidRequestError


class Vocabulary:
    """A model's tokens as bytes, if llguidance can read its tokenizer.

    If llguidance cannot read the tokenizer, only requests with logprobs or a grammar are refused.
    """

    def __init__(self, tokenizer_json: str, size: int, eos_token_id: int) -> None:
        self._tokens: LLTokenizer | None = None
        self._load_error = ""
        try:
            self._tokens = LLTokenizer(tokenizer_json, size, eos_token_id, slices=[])
        except ValueError as error:
            self._load_error = str(error)
        self.spell = functools.cache(self._spell)

    def require(self, param: str) -> LLTokenizer:
        """Return llguidance's tokenizer. Without one, raise an error that names `param`."""
        if self._tokens is None:
            cause = f"this model's tokens cannot be read as bytes ({self._load_error})"
            raise InvalidRequestError(f"{param}: {cause}", param)
        return self._tokens

    def _spell(self, token: int) -> tuple[str, tuple[int, ...]]:
        """A token's text and bytes. Invalid UTF-8 is spelled as OpenAI does it: "bytes:\\x.."."""
        data = self.require("logprobs").decode_bytes([token])
        try:
            return data.decode(), tuple(data)
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), tuple(data)
