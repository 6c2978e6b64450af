"""Incremental detokenization: token ids to text, one token at a time.

`tokenizers.decoders.DecodeStream` does not fit, because a model may sample bytes that are not
valid UTF-8. During a run of such bytes it yields no text and decodes the whole run again at each
token, and it has no way to flush them at the end. With a byte-fallback decoder, one invalid byte
after a valid one makes it raise "Invalid prefix encountered".
"""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"  # What a decoder gives for an incomplete or invalid character.
_CONTEXT_TOKENS = 4
_MAX_PENDING_TOKENS = 16


class Detokenizer:
    """Decodes a short window of recent tokens, so that a token's cost does not grow with the text.

    The window starts with a few tokens of context, whose text has been returned already. They are
    needed because some tokenizers decode a token differently at the start of a text.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt_ids: Sequence[int] = ()) -> None:
        """With `prompt_ids`, the text continues the prompt's, and keeps a leading space."""
        self._decode = decode
        # The context must start with a whole character. Otherwise a byte-fallback decoder turns
        # every byte that follows into a replacement character too.
        tails = [list(prompt_ids[-count:]) for count in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS)]
        self._window = next((t for t in tails if not decode(t).startswith(_REPLACEMENT)), tails[0])
        self._num_context_tokens = len(self._window)
        # How many characters of the window's text have been returned already.
        self._num_returned_chars = len(decode(self._window))

    def add(self, token: int) -> str:
        """Return the token's text. A character is held back until all its bytes have come."""
        self._window.append(token)
        text = self._decode(self._window)
        if not text.endswith(_REPLACEMENT):
            return self._advance(text)
        if len(self._window) - self._num_context_tokens < _MAX_PENDING_TOKENS:
            return ""
        # This is a run of invalid bytes. Only its last three can still become a character.
        new_text = text[self._num_returned_chars : -1]
        self._window = self._window[-_CONTEXT_TOKENS:]
        self._num_context_tokens = len(self._window)
        self._num_returned_chars = len(self._decode(self._window)) - 1
        return new_text

    def flush(self) -> str:
        """Return the text that is still held back, at the end of the output."""
        return self._advance(self._decode(self._window))

    def _advance(self, text: str) -> str:
        """Return the new part of the window's `text`, and make its tokens the next context."""
        new_text = text[self._num_returned_chars :]
        has_new_tokens = len(self._window) > self._num_context_tokens
        if new_text:
            del self._window[: self._num_context_tokens]
            text = self._decode(self._window)
        elif has_new_tokens and not self._decode(self._window[-1:] * 2):
            # Drop a special token that decodes to nothing, so that a run of them cannot grow the
            # window. A space token must stay, but alone it may decode to nothing too, because
            # decoders strip a leading space. Two copies of a space token do give some text.
            self._window.pop()
        self._num_context_tokens, self._num_returned_chars = len(self._window), len(text)
        return new_text
