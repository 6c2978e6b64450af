"""From a request's prompts or messages to token ids that fit in the model's context."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import pydantic_core

from kvrelay.common.errors import InvalidRequestError
from kvrelay.router.request import limits
from kvrelay.router.request.bodies import AnyBody, ChatBody, field_error
from kvrelay.router.request.chat_prompt import ChatPromptRenderer
from kvrelay.router.request.tokenizer import Tokenizer

_COUNTED_SLICE_BYTES = 1 << 15
# Cutting a text into slices adds a few tokens at each cut. This margin is far more than that.
_COUNT_MARGIN_TOKENS = 1 << 16


class EncodedPrompt(NamedTuple):
    """One prompt's tokens, and the text that they came from."""

    token_ids: tuple[int, ...]
    text: str | None  # None if the client sent token ids.


class PromptEncoder:
    """Renders and tokenizes prompts. It refuses an oversized prompt before doing that work."""

    def __init__(
        self, tokenizer: Tokenizer, chat: ChatPromptRenderer, vocab_size: int, context_length: int
    ) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self._vocab_size = vocab_size
        self._context_length = context_length
        self._max_prompt_bytes = max(
            context_length * limits.MAX_PROMPT_BYTES_PER_TOKEN, limits.MAX_PROMPT_BYTES_AT_LEAST
        )
        # A job keeps its prompt until it ends. If all prompts share one int object for each id,
        # a token takes 8 bytes instead of 40.
        self._shared_ids = tuple(range(vocab_size))

    def encode(self, body: AnyBody, num_new_tokens: int) -> Iterator[EncodedPrompt]:
        """Yield the body's prompts. Each must leave room for `num_new_tokens` in the context."""
        is_chat = isinstance(body, ChatBody)
        batch = [self._render_chat(body)] if isinstance(body, ChatBody) else body.prompt
        total_tokens = 0
        for prompt in batch:
            # A chat template writes the special tokens itself.
            ids = self._tokenize(prompt, not is_chat) if isinstance(prompt, str) else prompt
            if not ids:
                raise InvalidRequestError("the prompt is empty", "prompt")
            if 0 < (body.truncate_prompt_tokens or 0) < len(ids):
                cause = f"the prompt has {len(ids)} tokens, and cutting it is not supported"
                raise field_error("truncate_prompt_tokens", cause)
            if len(ids) + num_new_tokens > self._context_length:
                raise self._too_long(f"{len(ids)} tokens, with {num_new_tokens} to generate,")
            total_tokens += len(ids)
            if total_tokens > max(limits.MAX_JSON_VALUES, self._context_length):
                raise field_error("prompt", f"the batch has over {limits.MAX_JSON_VALUES} tokens")
            self.check_token_ids(ids, "prompt")
            shared_ids = tuple([self._shared_ids[token] for token in ids])
            yield EncodedPrompt(shared_ids, prompt if isinstance(prompt, str) else None)

    def check_token_ids(self, ids: Collection[int], param: str) -> None:
        """Raise an error that names the field `param` if an id is outside the vocabulary."""
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self._vocab_size:
                raise field_error(
                    param,
                    f"token id {token} is out of range: ids go from 0 to {self._vocab_size - 1}",
                )

    def _render_chat(self, body: ChatBody) -> str:
        """Apply the chat template, unless the input is too large.

        The size is checked first, because a template copies its text many times while it holds the
        GIL.
        """
        inputs = body.messages, body.offered_tools, body.documents, body.chat_template_kwargs
        # Allow twice a prompt's limit, since templates drop some input, such as earlier reasoning.
        if (num_bytes := len(pydantic_core.to_json(inputs))) > 2 * self._max_prompt_bytes:
            raise self._too_long(f"{num_bytes} bytes")
        return self._chat.render(body)

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenize `text`, unless it is too large.

        The size is checked first, because tokenizing takes many times the text's size in memory.
        """
        if len(text) > self._context_length * self._tokenizer.max_token_chars:
            raise self._too_long(f"{len(text)} characters")
        max_bytes = self._max_prompt_bytes
        if len(text) > max_bytes or len(data := text.encode()) > max_bytes:
            raise self._too_long(f"over {max_bytes} bytes")
        self._refuse_far_too_many_tokens(data)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _refuse_far_too_many_tokens(self, text: bytes) -> None:
        """Count tokens a slice at a time, until it is clear whether there are far too many."""
        tokens_left = self._context_length + _COUNT_MARGIN_TOKENS
        for start in range(0, len(text), _COUNTED_SLICE_BYTES):
            if len(text) - start <= tokens_left:  # The rest fits even at one byte per token.
                return
            piece = text[start : start + _COUNTED_SLICE_BYTES].decode(errors="ignore")
            tokens_left -= len(self._tokenizer.encode(piece, add_special_tokens=False))
            if tokens_left < 0:
                raise self._too_long(f"over {self._context_length} tokens")

    def _too_long(self, size: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"a prompt of {size} cannot fit in the context length of {self._context_length} "
            "tokens. Shorten the prompt or lower max_tokens.",
            "prompt",
        )
