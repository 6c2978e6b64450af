"""Keeps the text of a chat's messages from becoming control tokens, such as `<|im_start|>`.

A *control token* is a special token, or another added token that the chat template writes. If a
message could hold one, a web page in a tool's result could forge a system turn. So `escape`
replaces each control token in the template's input with a placeholder, and `encode` reads the
placeholders in the template's output as ordinary text.

transformers' `sanitize_control_tokens` has the same aim. But it leaves the keys of objects alone,
it tokenizes in Python once for each control token found, and it gives no chance to check the size
of the rendered text before that text is tokenized.
"""

import functools
import re
import secrets
from collections.abc import Collection, Iterable
from itertools import groupby, product
from typing import Any

import tokenizers

from kvrelay.common.errors import InvalidRequestError
from kvrelay.router.output.tool_formats import deepseek_v3
from kvrelay.router.output.tool_formats.granite import GRANITE

# A placeholder is this noncharacter, and a private-use character that says what it stands for.
_ESCAPE = "\ufdd0"
_FIRST_PRIVATE_USE = 0xF0000
# A model writes these markers itself, and system prompts tell it to. They open no turn, so they
# stay tokens in the content and the thoughts of system and assistant messages.
_OUTPUT_MARKERS = frozenset(
    ("<think>", "</think>", "<tool_call>", "</tool_call>", GRANITE.opener, *deepseek_v3.MARKERS)
)
_ROLES_WITH_OUTPUT_MARKERS = ("system", "assistant")


class ControlTokens:
    """The control tokens of one tokenizer and its chat templates."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, templates: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._controls = {
            token.content
            for token in tokenizer.get_added_tokens_decoder().values()
            if token.special
            or (token.content.strip() and any(token.content in each for each in templates))
        }
        self._placeholders = {
            text: _ESCAPE + chr(_FIRST_PRIVATE_USE + index)
            for index, text in enumerate([_ESCAPE, *sorted(self._controls)])
        }
        self._to_escape = re.compile(f"({_any_of(self._placeholders)})")

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value, with a placeholder for each control token in its strings."""
        if isinstance(value, str):
            return _replace(self._to_escape, self._placeholders, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def escape_message(self, message: dict[str, Any]) -> dict[str, Any]:
        escaped: dict[str, Any] = self.escape(message)
        if message.get("role") in _ROLES_WITH_OUTPUT_MARKERS:
            texts = [key for key, value in escaped.items() if isinstance(value, str)]
            for key, marker in product(texts, _OUTPUT_MARKERS & self._controls):
                escaped[key] = escaped[key].replace(self._placeholders[marker], marker)
        return escaped

    def encode(self, rendered: str, *, add_special_tokens: bool = False) -> list[int]:
        """Tokenize the text that the chat template made of escaped input."""
        if _ESCAPE not in rendered:
            # Unlike the library's `encode`, its batch method releases the GIL.
            [encoding] = self._tokenizer.encode_batch_fast(
                [rendered], add_special_tokens=add_special_tokens
            )
            return list(encoding.ids)
        return self._renaming_encoder.encode(rendered, add_special_tokens)

    @functools.cached_property
    def _renaming_encoder(self) -> "_RenamingEncoder":
        return _RenamingEncoder(self._tokenizer, self._controls, self._placeholders)


class _RenamingEncoder:
    """Encodes with the *twin*: a copy of the tokenizer whose control tokens have random names.

    In the rendered prompt, the template's control tokens get those names, and each placeholder gets
    its original text back. To the twin that text is not a token, so one call can tokenize the whole
    prompt.
    """

    def __init__(
        self, original: tokenizers.Tokenizer, controls: set[str], placeholders: dict[str, str]
    ) -> None:
        self._original = original
        self._twin = twin = tokenizers.Tokenizer(original.model)  # The vocabulary is not copied.
        twin.normalizer, twin.pre_tokenizer = original.normalizer, original.pre_tokenizer
        secret = secrets.token_urlsafe(9)
        self._replacements = {placeholder: text for text, placeholder in placeholders.items()}
        added, twin_tokens = original.get_added_tokens_decoder(), {}
        for token_id, token in added.items():
            if token.content in controls:
                name = self._replacements[token.content] = f"{secret}{token_id};"
                strips = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                token = tokenizers.AddedToken(name, normalized=False, **strips)
            twin_tokens[token_id] = token
        twin.add_tokens(list(twin_tokens.values()))
        self._original_ids = {twin.token_to_id(t.content): at for at, t in twin_tokens.items()}
        # The base vocabulary may still produce a special token's id from plain text. `encode`
        # refuses such a *forged* token, except the unknown token, which plain text may produce.
        unknown = getattr(original.model, "unk_token", None) or "<unk>"
        specials = {token.content for token in added.values() if token.special} - {unknown}
        self._forged_ids = set(map(original.model.token_to_id, specials))
        self._pattern = re.compile(f"({_ESCAPE}.|{_any_of(controls)})")

    def encode(self, rendered: str, add_special_tokens: bool) -> list[int]:
        text = _replace(self._pattern, self._replacements, rendered)
        [encoding] = self._twin.encode_batch_fast([text], add_special_tokens=False)
        twin_ids = encoding.ids
        if forged := self._forged_ids.intersection(twin_ids):
            token = self._original.id_to_token(forged.pop())
            cause = f"this model's tokenizer cannot write {token!r} as plain text. Leave it out."
            raise InvalidRequestError(f"messages: {cause}", "messages")
        ids = [self._original_ids.get(token, token) for token in twin_ids]
        return self._with_special_tokens(ids) if add_special_tokens else ids

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        """Put around `ids` what the tokenizer puts around any text, such as a BOS token."""
        sample = self._original.encode("a")
        is_added = sample.special_tokens_mask
        start, end = is_added.index(0), len(is_added) - is_added[::-1].index(0)
        return [*sample.ids[:start], *ids, *sample.ids[end:]]


def _replace(pattern: re.Pattern[str], replacements: dict[str, str], text: str) -> str:
    """Replace each match of `pattern`, which is one group, if `replacements` has it."""
    pieces = pattern.split(text)
    pieces[1::2] = [replacements.get(match, match) for match in pieces[1::2]]
    return "".join(pieces)


def _any_of(texts: Iterable[str]) -> str:
    """A regex for the longest of `texts`, in which they share their prefixes.

    With a plain list of alternatives, each `<` in a message would be compared with each of a
    thousand reserved tokens, while the GIL is held.
    """
    texts = sorted(texts)
    branches = [
        re.escape(first) + _any_of(text[1:] for text in group)
        for first, group in groupby(filter(None, texts), key=lambda text: text[0])
    ]
    if not branches:
        return "" if texts else "(?!)"
    if "" in texts:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
