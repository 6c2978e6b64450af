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


def _isolate(regex: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def _split_by(*alternatives: str) -> list[dict[str, Any]]:
    return [_isolate("|".join([*alternatives, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])), BYTE_LEVEL]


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
_QWEN3_5 = _split_by(
    _CONTRACTION, _BEFORE_WORD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
)
_GPT4O = _split_by(
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
    r"\p{N}{1,3}",
    _SYMBOLS + r"[\r\n/]*",
)
_DEEPSEEK_V3 = [
    _isolate(r"\p{N}{1,3}"),
    _isolate("[\u4e00-\u9fa5\u3040-\u30ff]+"),  # Chinese characters, and Japanese kana.
    *_split_by(
        r"[!-/:-@\[-`{-~][A-Za-z]+",  # ASCII punctuation before a word, as in ".py".
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
    ),
]
_BY_NAME = {
    name: rules
    for names, rules in [
        (
            ("llama-bpe", "llama3", "llama-v3"),
            PreTokenizer(_GPT4, ignore_merges=True, adds_bos=True),
        ),
        (("dbrx", "smaug-bpe"), PreTokenizer(_GPT4)),
        (("qwen2", "deepseek-r1-qwen"), PreTokenizer(_QWEN2, composes_accents=True)),
        (("qwen35",), PreTokenizer(_QWEN3_5, composes_accents=True)),
        (("gpt-4o",), PreTokenizer(_GPT4O, ignore_merges=True)),
        (("deepseek-v3",), PreTokenizer(_DEEPSEEK_V3)),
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
