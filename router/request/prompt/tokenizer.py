"""A model's tokenizer and chat template, from transformers' `AutoTokenizer`."""

import inspect
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from kvrelay.common.errors import ConfigError, InvalidRequestError
from kvrelay.common.model.files import read_text
from kvrelay.common.model.tokenizer.auto import load_auto_tokenizer
from kvrelay.common.model.tokenizer.end_tokens import read_eos_token_ids
from kvrelay.router.output.detokenizer import Detokenizer
from kvrelay.router.output.vocabulary import Vocabulary
from kvrelay.router.request.prompt.control_tokens import ControlTokens


class Tokenizer:
    """Converts between text and one model's token ids, and renders its chat template.

    Text and ids are converted by the `tokenizers` object inside transformers' tokenizer. The
    wrapper's own methods would add Python work to each token of each stream.
    """

    def __init__(
        self,
        folder: Path,
        vocab_size: int = 0,
        tokenizer_json: str = "",
        chat_template_file: str | None = None,
    ) -> None:
        """`vocab_size` is the number of the model's logits, which may exceed the number of tokens.

        `tokenizer_json` is the text of the folder's tokenizer.json, if that has been read already.
        The template in `chat_template_file` replaces the model's own.
        """
        self._auto = auto = load_auto_tokenizer(folder, tokenizer_json)
        if chat_template_file:
            auto.chat_template = _read_template(Path(chat_template_file))
        self._tokenizer: tokenizers.Tokenizer = auto.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        vocab = self._tokenizer.get_vocab()
        self.max_token_chars = max(map(len, vocab), default=1)
        added = self._tokenizer.get_added_tokens_decoder()
        self._added_ids = {token.content: at for at, token in added.items()}
        self.special_texts = {at: token.content for at, token in added.items() if token.special}
        templates = _compile_templates(auto.chat_template, chat_template_file or folder)
        self._controls = ControlTokens(self._tokenizer, templates)
        self._chat_options = {"self", *inspect.signature(auto.apply_chat_template).parameters}
        size = max(vocab_size, max(vocab.values(), default=0) + 1)
        # Drop end tokens beyond the model's vocabulary. The model never samples them, and workers
        # would refuse them as stop tokens.
        named = read_eos_token_ids(folder, auto.eos_token_id)
        self.eos_token_ids = [token for token in named if token < (vocab_size or size)]
        end_token = min(self.eos_token_ids, default=0)
        self.vocabulary = Vocabulary(self._tokenizer.to_str(), size, end_token)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Unlike the library's `encode`, its batch method releases the GIL.
        encodings = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encodings[0].ids)

    def encode_chat(self, rendered: str, *, add_special_tokens: bool = False) -> list[int]:
        """Tokenize a result of `render_chat`. Control tokens in messages stay plain text."""
        return self._controls.encode(rendered, add_special_tokens=add_special_tokens)

    def token_name(self, token: int) -> str:
        """A token as the vocabulary spells it, as in "Ġtide". Empty if the id has no token."""
        return self._tokenizer.id_to_token(token) or ""

    def decode(self, token_ids: Sequence[int]) -> str:
        """Decode without the special tokens."""
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True))

    def decode_all(self, token_ids: Sequence[int]) -> str:
        """Decode with the special tokens."""
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    def decode_long(self, token_ids: list[int]) -> str:
        """Like `decode_all`, but releases the GIL. That overhead pays off only for long lists."""
        return str(self._tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0])

    def decoder_showing(self, markers: Collection[str]) -> Callable[[list[int]], str]:
        """A function like `decode` that keeps `markers`, even if they are special tokens."""
        hidden = self.special_texts.keys() - set(map(self.added_token_id, markers))
        return lambda ids: self.decode_all([token for token in ids if token not in hidden])

    def added_token_id(self, text: str) -> int | None:
        """The id of the added token, such as `<tool_call>`, that has exactly this text."""
        return self._added_ids.get(text)

    def offsets_in_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Where each token of `encode(text)` begins in the text, before any normalization."""
        [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        offsets, previous_end = [], 0
        for (start, end), added in zip(encoding.offsets, encoding.special_tokens_mask, strict=True):
            # Some tokenizers leave a token's leading space out of its span.
            follows_directly = added or text[previous_end:start].isspace()
            offsets.append(previous_end if follows_directly else start)
            previous_end = max(previous_end, end)
        return offsets

    def offsets_in_decoded(self, token_ids: Sequence[int]) -> list[int]:
        """Where each token begins in `decode_all(token_ids)`."""
        lengths = map(len, map(Detokenizer(self.decode_all).add, token_ids[:-1]))
        return list(accumulate(lengths, initial=0))

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any] | None = None,
        *,
        tools: list[Any] | None = None,
        documents: list[Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """Apply the chat template. Tokenize the result with `encode_chat`.

        Where the input has the text of a control token, the result has a placeholder.
        """
        if not self._auto.chat_template:
            raise InvalidRequestError(
                "this model has no chat template. Use /v1/completions, or start the router with "
                "--chat-template FILE."
            )
        given = {
            "tools": tools,
            "documents": documents,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        # `apply_chat_template` takes variables and its own options alike. A client must not set
        # the other options, least of all `chat_template`, which is a program.
        given |= {
            name: value
            for name, value in (variables or {}).items()
            if name in given or name not in self._chat_options
        }
        escaped = list(map(self._controls.escape_message, messages))
        try:
            return str(
                self._auto.apply_chat_template(
                    escaped, tokenize=False, **self._controls.escape(given)
                )
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRequestError(
                f"the model's chat template refused the messages: {error!s:.500}", "messages"
            ) from error


def _read_template(path: Path) -> str:
    template = read_text(path)
    # People mistake a tokenizer_config.json, or the name of another server's template, for one.
    if path.suffix == ".json" or not ("{{" in template or "{%" in template):
        raise ConfigError(f"--chat-template: {path} is not a Jinja template")
    return template


def _compile_templates(templates: Any, origin: Path | str) -> list[str]:
    """Return a tokenizer's chat templates, which may be one or several by name, or raise."""
    from transformers.utils.chat_template_utils import render_jinja_template  # Slow to import.

    texts = list(templates.values()) if isinstance(templates, dict) else [templates]
    texts = [text for text in texts if text]
    try:
        for text in texts:  # With no conversation, this only compiles the template.
            render_jinja_template([], chat_template=text)
    except (TypeError, jinja2.TemplateError) as error:
        raise ConfigError(f"the chat template in {origin} is malformed: {error!r}") from error
    return texts
