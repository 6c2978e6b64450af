"""What the router knows of its own model, which every server must serve too."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from os.path import commonprefix

from llguidance import LLTokenizer

_TOKENS_PER_SAMPLE = 4096
# Placeholder tokens, which llama.cpp spells as nothing. No model is trained to write them.
_UNUSED_TOKEN = re.compile(r"<unused\d+>")
# Engines differ in the spaces that they put between tokens, and in how they spell a space.
_BLANKS = re.compile(r"[\s\N{LOWER ONE EIGHTH BLOCK}]+")
_HUB_CACHE_FOLDER = re.compile(r"models--[^/]+?--([^/]+)/snapshots/[^/]+/?$")
# What follows a model's name in the name of a quantized copy, or of a part of a split GGUF file.
_FORMAT_SUFFIX = re.compile(
    r"[-_.:](gguf|\d{5}-of-\d{5}|(ud-)?i?q\d\w*|b?f16|f32|(mx|nv)?fp[48]|int[48]|awq|gptq)$"
)


@dataclass(frozen=True)
class ExpectedModel:
    """One router's model. The cached properties walk the vocabulary, so read them in a thread."""

    name: str  # As the operator gave it: a folder, a GGUF file, or a name on Hugging Face.
    context_length: int
    vocab_size: int
    eos_token_ids: Collection[int]
    decode: Callable[[Sequence[int]], str]  # Token ids to text, with the special tokens.
    # Returns the tokens as llguidance reads them, or raises `InvalidRequestError` if it cannot.
    get_byte_tokenizer: Callable[[], LLTokenizer]

    def has_name(self, model_path: str) -> bool:
        """Whether a server's path names this model, whatever its folder and its quantization."""
        return _bare_name(model_path) == _bare_name(self.name)

    @functools.cached_property
    def vocabulary_samples(self) -> list[tuple[list[int], str]]:
        """Every token that is text by itself, in lists of ids, each list with its text."""
        texts = {token: self.decode([token]) for token in range(self.vocab_size)}
        ids = [
            token
            for token, text in texts.items()
            if text and "\N{REPLACEMENT CHARACTER}" not in text and not _UNUSED_TOKEN.match(text)
        ]
        samples = (
            ids[at : at + _TOKENS_PER_SAMPLE] for at in range(0, len(ids), _TOKENS_PER_SAMPLE)
        )
        return [(sample, "".join(map(texts.__getitem__, sample))) for sample in samples]

    @functools.cached_property
    def tokens_by_bytes(self) -> dict[bytes, int]:
        """The id of every token but the special ones. Of equal tokens, the highest id is kept."""
        tokenizer = self.get_byte_tokenizer()
        return {
            tokenizer.decode_bytes([token]): token
            for token in range(self.vocab_size)
            if not tokenizer.is_special_token(token)
        }


def describe_text_difference(ours: str, theirs: str) -> str | None:
    """How a server's text for a vocabulary sample differs from the router's, if it does."""
    ours, theirs = _BLANKS.sub("", ours), _BLANKS.sub("", theirs)
    if ours == theirs:
        return None
    at = len(commonprefix([ours, theirs]))  # noqa: RUF071
    ours, theirs = ours[at : at + 24], theirs[at : at + 24]
    return f"it reads token ids as {theirs!r} that the router reads as {ours!r}"


def _bare_name(path: str) -> str:
    in_hub_cache = _HUB_CACHE_FOLDER.search(path)
    name = (in_hub_cache[1] if in_hub_cache else re.split(r"[/\\]", path.rstrip("/"))[-1]).lower()
    while suffix := _FORMAT_SUFFIX.search(name):
        name = name[: suffix.start()]
    return name
