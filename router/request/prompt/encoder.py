"""From a request's prompts or messages to token ids that fit in the model's context."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import pydantic_core

from kvrelay.common.errors import ContextLengthError, InvalidRequestError
from kvrelay.router.request.body import limits
from kvrelay.router.request.body.bodies import AnyBody, ChatBody, field_error
from kvrelay.router.request.prompt.chat_prompt import ChatPromptRenderer
from kvrelay.router.request.prompt.tokenizer import Tokenizer

_COUNTED_SLICE_BYTES = 1 << 15
# Cutting a text into slices adds a few tokens at each cut. This margin is far more than that.
_COUNT_MARGIN_TOKENS = 1 << 16


class EncodedPrompt(NamedTuple):
    """One prompt's tokens, and the text that they came from."""

    token_ids: tuple[int, ...]
    text: str | None  # None if the client sent token ids, or if the prompt was truncated.


class PromptEncoder:
    """Renders and tokenizes prompts. It refuses an oversized prompt before doing that work."""

    def __init__(
        self, tokenizer: Tokenizer, chat: ChatPromptRenderer, vocab_size: int, context_length: int
    ) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self._vocab_size = vocab_size
        self.context_length = context_length
        self._max_prompt_bytes = max(
            context_length * limits.MAX_PROMPT_BYTES_PER_TOKEN, limits.MAX_PROMPT_BYTES_AT_LEAST
        )
        # A job keeps its prompt until it ends. If all prompts share one int object for each id,
        # a token takes 8 bytes instead of 40.
        self._shared_ids = tuple(range(vocab_size))

    def encode(self, body: AnyBody, num_new_tokens: int) -> Iterator[EncodedPrompt]:
        """Yield the body's prompts. Each must leave room for `num_new_tokens` in the context."""
        batch = [self._render_chat(body)] if isinstance(body, ChatBody) else body.prompt
        num_kept = body.truncate_prompt_tokens or None
        if num_kept == -1:
            num_kept = max(self.context_length - num_new_tokens, 1)
        total_tokens = 0
        for prompt in batch:
            ids = self._tokenize(prompt, body) if isinstance(prompt, str) else prompt
            if not ids:
                raise InvalidRequestError("the prompt is empty", "prompt")
            total_tokens += len(ids)  # Before truncation, to limit the work of tokenizing.
            if num_kept and num_kept < len(ids):
                prompt = ids = (
                    ids[:num_kept] if body.truncation_side == "right" else ids[-num_kept:]
                )
            if len(ids) + num_new_tokens > self.context_length:
                raise self._too_long(f"{len(ids)} tokens, with {num_new_tokens} to generate")
            if len(batch) > 1 and total_tokens > max(limits.MAX_JSON_VALUES, self.context_length):
                raise field_error("prompt", f"the batch has over {limits.MAX_JSON_VALUES} tokens")
            self.check_token_ids(ids, "prompt")
            shared_ids = tuple([self._shared_ids[token] for token in ids])
            yield EncodedPrompt(shared_ids, prompt if isinstance(prompt, str) else None)

    def tokenize_chat(self, body: ChatBody) -> list[int]:
        """The tokens of a chat's prompt, even if they do not fit in the context."""
        self._check_bytes(text := self._render_chat(body))
        return self._tokenizer.encode_chat(text, add_special_tokens=body.adds_special_tokens)

    def tokenize_text(self, text: str, add_special_tokens: bool) -> list[int]:
        """The tokens of a completion's prompt, even if they do not fit in the context."""
        self._check_bytes(text)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def token_names(self, ids: list[int]) -> list[str]:
        names = {token: self._tokenizer.token_name(token) for token in set(ids)}
        return [names[token] for token in ids]

    def detokenize(self, ids: list[int]) -> str:
        """The text of `ids` with the special tokens, unless it is far larger than a prompt."""
        self.check_token_ids(ids, "tokens")
        name, limit = self._tokenizer.token_name, 2 * self._max_prompt_bytes
        if sum(len(name(token)) * count for token, count in Counter(ids).items()) > limit:
            raise field_error("tokens", f"their text would have over {limit} characters")
        return self._tokenizer.decode_long(ids)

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

    def _tokenize(self, text: str, body: AnyBody) -> list[int]:
        """Tokenize a prompt of `body`, unless it is too large.

        The size is checked first, because tokenizing takes many times the text's size in memory.
        """
        must_fit = not body.truncate_prompt_tokens
        if must_fit and len(text) > self.context_length * self._tokenizer.max_token_chars:
            raise self._too_long(f"{len(text)} characters")
        self._check_bytes(text)
        if must_fit:
            self._refuse_far_too_many_tokens(text.encode())
        tokenizer = self._tokenizer
        encode = tokenizer.encode_chat if isinstance(body, ChatBody) else tokenizer.encode
        return encode(text, add_special_tokens=body.adds_special_tokens)

    def _check_bytes(self, text: str) -> None:
        if len(text) > self._max_prompt_bytes or len(text.encode()) > self._max_prompt_bytes:
            raise self._too_long(f"over {self._max_prompt_bytes} bytes")

    def _refuse_far_too_many_tokens(self, text: bytes) -> None:
        """Count tokens a slice at a time, until it is clear whether there are far too many."""
        tokens_left = self.context_length + _COUNT_MARGIN_TOKENS
        for start in range(0, len(text), _COUNTED_SLICE_BYTES):
            if len(text) - start <= tokens_left:  # The rest fits even at one byte per token.
                return
            piece = text[start : start + _COUNTED_SLICE_BYTES].decode(errors="ignore")
            tokens_left -= len(self._tokenizer.encode(piece, add_special_tokens=False))
            if tokens_left < 0:
                raise self._too_long(f"over {self.context_length} tokens")

    def _too_long(self, size: str) -> ContextLengthError:
        return ContextLengthError(
            f"this model's maximum context length is {self.context_length} tokens, but the prompt "
            f"has {size}. Shorten the prompt or lower max_tokens.",
            "prompt",
        )
