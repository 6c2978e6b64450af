"""A model's tokenizer and chat template, loaded by hand because `AutoTokenizer` imports torch."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from kvrelay.common.errors import ConfigError, InvalidRequestError
from kvrelay.common.model.files import read_json, read_text
from kvrelay.router.output.detokenizer import Detokenizer
from kvrelay.router.output.vocabulary import Vocabulary

_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


class Tokenizer:
    """Converts between text and one model's token ids, and renders its chat template."""

    def __init__(self, folder: Path, vocab_size: int = 0, tokenizer_json: str = "") -> None:
        """`vocab_size` is the number of the model's logits, which may exceed the number of tokens.

        `tokenizer_json` is the text of the folder's tokenizer.json, if that has been read already.
        """
        tokenizer_json = tokenizer_json or read_text(folder / "tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # The library has no narrower class.
            raise ConfigError(f"{folder / 'tokenizer.json'} is not a tokenizer: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        vocab = self._tokenizer.get_vocab()
        self.max_token_chars = max(map(len, vocab), default=1)
        added = self._tokenizer.get_added_tokens_decoder()
        self._added_ids = {token.content: at for at, token in added.items()}
        self.special_texts = {at: token.content for at, token in added.items() if token.special}
        config = {
            **read_json(folder / "special_tokens_map.json", required=False),
            **read_json(folder / "tokenizer_config.json", required=False),
        }
        try:
            self._template_tokens = _special_tokens(config)
            self._template = _chat_template(folder, config)
            if self._template:
                # With no conversation, this only compiles the template, to find errors early.
                render_jinja_template([], chat_template=self._template)
        except (LookupError, TypeError, jinja2.TemplateError) as error:
            raise ConfigError(
                f"the special tokens or the chat template in {folder} are malformed: {error!r}"
            ) from error
        size = max(vocab_size, max(vocab.values(), default=0) + 1)
        # Drop end tokens beyond the model's vocabulary. The model never samples them, and workers
        # would refuse them as stop tokens.
        named = self._find_eos_token_ids(folder)
        self.eos_token_ids = [token for token in named if token < (vocab_size or size)]
        self.vocabulary = Vocabulary(tokenizer_json, size, min(self.eos_token_ids, default=0))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Unlike the library's `encode`, its batch method releases the GIL.
        encodings = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encodings[0].ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Decode without the special tokens."""
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True))

    def decode_all(self, token_ids: Sequence[int]) -> str:
        """Decode with the special tokens."""
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    def decoder_showing(self, markers: Collection[str]) -> Callable[[list[int]], str]:
        """A function like `decode` that keeps `markers`, even if they are special tokens."""
        hidden = self.special_texts.keys() - set(map(self.added_token_id, markers))
        return lambda ids: self.decode_all([token for token in ids if token not in hidden])

    def added_token_id(self, text: str) -> int | None:
        """The id of the added token, such as `<tool_call>`, that has exactly this text."""
        return self._added_ids.get(text)

    def offsets_in_text(self, text: str) -> list[int]:
        """Where each token of `encode(text)` begins in the text, before any normalization."""
        [encoding] = self._tokenizer.encode_batch([text])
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
        """Apply the chat template. Encode the result with `add_special_tokens=False`."""
        if not self._template:
            raise InvalidRequestError("this model has no chat template. Use /v1/completions.")
        given = {
            **self._template_tokens,
            "tools": tools,
            "documents": documents,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **(variables or {}),
        }
        try:
            rendered: Any = render_jinja_template([messages], chat_template=self._template, **given)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRequestError(
                f"the model's chat template refused the messages: {error!s:.500}", "messages"
            ) from error
        return str(rendered[0][0])  # The result starts with a list of texts, one per conversation.

    def _find_eos_token_ids(self, folder: Path) -> list[int]:
        """Checkpoints name their end token in up to three places, which do not always agree."""
        found = {self._tokenizer.token_to_id(self._template_tokens.get("eos_token", ""))}
        for path in (folder / "generation_config.json", folder / "config.json"):
            named = read_json(path, required=False).get("eos_token_id")
            for token in named if isinstance(named, list) else [named]:
                if token is not None and (type(token) is not int or token < 0):
                    raise ConfigError(f"{path}: eos_token_id {token!r} is not a token id")
                found.add(token)
        return sorted(token for token in found if token is not None)


def _special_tokens(config: dict[str, Any]) -> dict[str, Any]:
    given = {name: config[name] for name in _SPECIAL_TOKENS if config.get(name)}
    return {
        name: token if isinstance(token, str) else token["content"] for name, token in given.items()
    }


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    template: str | list[dict[str, str]] | None = config.get("chat_template")
    if isinstance(template, list):
        return next((named["template"] for named in template if named["name"] == "default"), None)
    return template
