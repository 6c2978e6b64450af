"""How each byte-level BPE vocabulary splits text into words before it merges their bytes.

A GGUF file stores only a name for these rules, under "tokenizer.ggml.pre". Each entry here restores
the rules of the tokenizer.json that llama.cpp's converter gave that name.
"""

from dataclasses import dataclass
from typing import Any

BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


@dataclass(frozen=True)
class PreTokenizer:
    """The rules that one name stands for."""

    steps: list[dict[str, Any]]  # As tokenizer.json writes them.
    ignore_merges: bool = False  # Whether a word that is in the vocabulary is taken whole.
    composes_accents: bool = False  # Whether text is first normalized to NFC.
    adds_bos: bool = False  # Applies to files that do not say whether to add BOS.


def _split_by(*alternatives: str) -> list[dict[str, Any]]:
    pattern = {"Regex": "|".join([*alternatives, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return [split, BYTE_LEVEL]


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _BEFORE_WORD + r"\p{L}+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = [BYTE_LEVEL | {"use_regex": True}]
_GPT2_WITH_SINGLE_DIGITS = [{"type": "Digits", "individual_digits": True}, *_GPT2]
_GPT4 = _split_by(_CONTRACTION, _WORD, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*")
_QWEN2 = _split_by(_CONTRACTION, _WORD, r"\p{N}", _SYMBOLS + r"[\r\n]*")
_TEKKEN = _split_by(
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*",
    r"\p{N}",
    _SYMBOLS + r"[\r\n/]*",
)
_BY_NAME = {
    name: rules
    for names, rules in [
        (
            ("llama-bpe", "llama3", "llama-v3"),
            PreTokenizer(_GPT4, ignore_merges=True, adds_bos=True),
        ),
        (("dbrx", "smaug-bpe"), PreTokenizer(_GPT4)),
        (("qwen2", "deepseek-r1-qwen"), PreTokenizer(_QWEN2, composes_accents=True)),
        (("tekken", "pixtral"), PreTokenizer(_TEKKEN, ignore_merges=True, adds_bos=True)),
        (("smollm", "starcoder", "refact"), PreTokenizer(_GPT2_WITH_SINGLE_DIGITS)),
        (("gpt-2", "granite-docling"), PreTokenizer(_GPT2)),
    ]
    for name in names
}


def find_pre_tokenizer(name: object) -> PreTokenizer:
    """Raise `ValueError` for an unknown name, since a guess would give the model wrong tokens."""
    if name in (None, "default"):
        raise ValueError(
            "the file does not say how its tokenizer splits text (tokenizer.ggml.pre). "
            "Convert the model again with a current llama.cpp."
        )
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ValueError(
            f"the pre-tokenizer {name!r:.80} is not supported. Supported: {', '.join(_BY_NAME)}."
        )
    return _BY_NAME[name]
