"""Rebuilds a model's tokenizer files from the vocabulary in a GGUF file.

transformers has a conversion too, but it imports torch, and treats a pre-tokenizer that it does not
know as GPT-2's, which gives other token ids without a warning.
"""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from kvrelay.common.model.gguf.header import Metadata
from kvrelay.common.model.gguf.pre_tokenizers import BYTE_LEVEL, find_pre_tokenizer

Json = dict[str, Any]

TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "generation_config.json"
_SPACE = "▁"  # How SentencePiece writes a space.
_SPECIAL_TYPES = TokenType.CONTROL, TokenType.UNKNOWN
_SPECIAL_ID_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
    "sep_token": "seperator_token_id",  # The format has this spelling.
}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# GGUF has keys for only a few stop tokens, so llama.cpp also knows stop tokens by their text.
# `_CONTROL_STOPS` are ordinary text in some vocabularies, so they stop only if typed as CONTROL.
_ALWAYS_STOPS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"}
_CONTROL_STOPS = {"<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<｜end▁of▁sentence｜>"}  # noqa: RUF001
_ALWAYS_STOPS |= {"<|return|>", "<|call|>", "<turn|>", "<|tool_response>"}  # gpt-oss and Gemma 4.
# The converter types these control tokens as USER_DEFINED, which a user's text could then contain.
_GEMMA4_CONTROLS = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')
}
# From the keys under "general.sampling." to those of generation_config.json.
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


@dataclass(frozen=True)
class _Vocabulary:
    """The keys under "tokenizer.ggml.", with the tokens checked."""

    keys: Metadata
    tokens: list[str]
    types: list[int]

    def token_id(self, key: str) -> int | None:
        """The id that `key` names. As in llama.cpp, an id outside the vocabulary is ignored."""
        found = self.keys.get(key)
        return found if type(found) is int and 0 <= found < len(self.tokens) else None

    def ids(self) -> dict[str, int]:
        """Each token's id. The unused tokens that only pad the embedding are left out."""
        ids: dict[str, int] = {}
        for at, (token, kind) in enumerate(zip(self.tokens, self.types, strict=True)):
            if kind != TokenType.UNUSED:
                ids.setdefault(token, at)
        return ids


def translate_tokenizer(metadata: Metadata) -> dict[str, Json]:
    """Return the tokenizer's files by name. Raise `ValueError` if the ids would not be right."""
    vocabulary = _read_vocabulary(metadata)
    contents = (
        _tokenizer(vocabulary),
        _tokenizer_config(vocabulary, metadata),
        _generation_config(vocabulary, metadata),
    )
    return dict(zip(TOKENIZER_FILES, contents, strict=True))


def _read_vocabulary(metadata: Metadata) -> _Vocabulary:
    keys = _under("tokenizer.ggml.", metadata)
    if (kind := keys.get("model")) not in ("gpt2", "llama", "gemma4"):
        raise ValueError(
            f"the tokenizer {kind!r:.80} is not supported, only gpt2 (byte-level BPE), "
            "llama (SentencePiece) and gemma4"
        )
    tokens = _list_of(str, keys, "tokens")
    types = (
        _list_of(int, keys, "token_type")
        if "token_type" in keys
        else [TokenType.NORMAL] * len(tokens)
    )
    if len(types) != len(tokens):
        raise ValueError(f"the vocabulary has {len(tokens)} tokens but {len(types)} token types")
    keys = _SENTENCEPIECE_IDS | keys if kind == "llama" else keys
    controls = _ALWAYS_STOPS
    if kind == "gemma4":  # The first files wrongly ask for no BOS. llama.cpp overrules them too.
        keys |= {"add_space_prefix": False, "add_bos_token": True}
        controls = controls | _GEMMA4_CONTROLS
    named = [keys.get(key) for key in _SPECIAL_ID_KEYS.values()]
    # Some files fail to mark BOS or a stop token as a control token. Others name an ordinary token
    # such as "," as BOS or padding, and that token must stay ordinary.
    types = [
        TokenType.CONTROL if token in controls or (at in named and _is_markup(token)) else kind
        for at, (token, kind) in enumerate(zip(tokens, types, strict=True))
    ]
    return _Vocabulary(keys, tokens, types)


def _is_markup(token: str) -> bool:
    return token[:1] + token[-1:] in ("<>", "[]") and len(token) > 2


def _tokenizer(vocabulary: _Vocabulary) -> Json:
    ids = vocabulary.ids()
    is_byte_level = vocabulary.keys["model"] == "gpt2"
    steps, adds_bos = (_byte_level if is_byte_level else _sentencepiece)(vocabulary, ids)
    added = [
        {
            "id": at,
            "content": token,
            "special": vocabulary.types[at] in _SPECIAL_TYPES,
            **dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False),
        }
        for token, at in ids.items()
        if token and vocabulary.types[at] in (*_SPECIAL_TYPES, TokenType.USER_DEFINED)
    ]
    post_processor = _post_processor(vocabulary, adds_bos)
    return {"version": "1.0", "added_tokens": added, "post_processor": post_processor} | steps


def _byte_level(vocabulary: _Vocabulary, ids: dict[str, int]) -> tuple[Json, bool]:
    """Return the steps of a byte-level BPE tokenizer, and whether it adds BOS by default."""
    pre = find_pre_tokenizer(vocabulary.keys.get("pre"))
    # A vocabulary of only bytes has no merges, and the converter then leaves the key out.
    has_merges = vocabulary.keys.get("merges") or vocabulary.types.count(TokenType.NORMAL) > 256
    merges = _listed_merges(vocabulary, ids) if has_merges else []
    model = {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": pre.ignore_merges}
    return {
        "normalizer": {"type": "NFC"} if pre.composes_accents else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre.steps},
        "model": model,
        "decoder": BYTE_LEVEL,
    }, pre.adds_bos


def _sentencepiece(vocabulary: _Vocabulary, ids: dict[str, int]) -> tuple[Json, bool]:
    """Return the steps of a SentencePiece tokenizer, and whether it adds BOS by default.

    Gemma 4's tokenizer has the same steps, but its file lists the merges.
    """
    is_gemma4 = vocabulary.keys["model"] == "gemma4"
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if vocabulary.keys.get("add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = vocabulary.token_id("unknown_token_id")
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "model": {
            "type": "BPE",
            "vocab": ids,
            "merges": (_listed_merges if is_gemma4 else _merges_from_scores)(vocabulary, ids),
            "unk_token": None if unknown is None else vocabulary.tokens[unknown],
            "byte_fallback": True,
            "fuse_unk": True,
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
    }, True


def _listed_merges(vocabulary: _Vocabulary, ids: dict[str, int]) -> list[list[str]]:
    merges = [merge.split(" ") for merge in _list_of(str, vocabulary.keys, "merges")]
    for pair in merges:
        if len(pair) != 2 or not (pair[0] in ids and pair[1] in ids and "".join(pair) in ids):
            raise ValueError(f"the merge {' '.join(pair)!r:.80} does not fit the vocabulary")
    return merges


def _merges_from_scores(vocabulary: _Vocabulary, ids: dict[str, int]) -> list[list[str]]:
    """SentencePiece always joins the two neighbors that make the token with the highest score."""
    scores = _list_of(float, vocabulary.keys, "scores")
    if len(scores) != len(vocabulary.tokens):
        raise ValueError(
            f"the vocabulary has {len(vocabulary.tokens)} tokens but {len(scores)} scores"
        )
    normal = [token for token, at in ids.items() if vocabulary.types[at] == TokenType.NORMAL]
    # In a file converted from tokenizer.json, all scores are equal. The ids then give the original
    # order of merges, except that tokens of only spaces were merged last.
    normal.sort(key=lambda token: (-scores[ids[token]], not token.strip(_SPACE)))
    return [
        [token[:cut], token[cut:]]
        for token in normal
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]


def _post_processor(vocabulary: _Vocabulary, adds_bos: bool) -> Json:
    """The step that puts BOS before a text and EOS after it, if the file asks for them."""
    special_tokens = {}

    def piece(name: str, default: bool) -> list[Json]:
        at = vocabulary.token_id(f"{name}_token_id")
        if at is None or not vocabulary.keys.get(f"add_{name}_token", default):
            return []
        token = vocabulary.tokens[at]
        special_tokens[token] = {"id": token, "ids": [at], "tokens": [token]}
        return [{"SpecialToken": {"id": token, "type_id": 0}}]

    before, after = piece("bos", adds_bos), piece("eos", False)
    first, second = ([*before, {"Sequence": {"id": name, "type_id": 0}}, *after] for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": first,
        "pair": first + second,
        "special_tokens": special_tokens,
    }


def _tokenizer_config(vocabulary: _Vocabulary, metadata: Metadata) -> Json:
    # This class uses tokenizer.json as it is. A family's own class would replace some of its steps.
    config: Json = {"tokenizer_class": "TokenizersBackend", "clean_up_tokenization_spaces": False}
    for name, key in _SPECIAL_ID_KEYS.items():
        if (at := vocabulary.token_id(key)) is not None and vocabulary.types[at] in _SPECIAL_TYPES:
            config[name] = vocabulary.tokens[at]
    templates = _under("tokenizer.chat_template.", metadata)
    if default := metadata.get("tokenizer.chat_template"):
        templates["default"] = default
    if list(templates) == ["default"]:
        config["chat_template"] = default
    elif templates:
        config["chat_template"] = [{"name": n, "template": text} for n, text in templates.items()]
    return config


def _generation_config(vocabulary: _Vocabulary, metadata: Metadata) -> Json:
    stops = {vocabulary.token_id(f"{name}_token_id") for name in ("eos", "eot", "eom")}
    stops |= {
        at
        for at, token in enumerate(vocabulary.tokens)
        if vocabulary.types[at] == TokenType.CONTROL and token in _ALWAYS_STOPS | _CONTROL_STOPS
    }
    if {"<|return|>", "<|end|>"} <= set(vocabulary.tokens):  # gpt-oss answers after an `<|end|>`.
        stops.discard(vocabulary.tokens.index("<|end|>"))
    sampling = _under("general.sampling.", metadata)
    config = {name: sampling[key] for key, name in _SAMPLING_KEYS.items() if key in sampling}
    if suppressed := vocabulary.keys.get("suppress_tokens"):
        config["suppress_tokens"] = suppressed
    return config | {"eos_token_id": sorted(at for at in stops if at is not None)}


def _under(prefix: str, metadata: Metadata) -> Metadata:
    return {key[len(prefix) :]: value for key, value in metadata.items() if key.startswith(prefix)}


def _list_of(item_type: type, keys: Metadata, key: str) -> list[Any]:
    """Read an array. All items of a GGUF array have one type, so only the first is checked."""
    items = keys.get(key)
    if not isinstance(items, list) or not items or type(items[0]) is not item_type:
        raise ValueError(f"tokenizer.ggml.{key} is missing, or is no list of {item_type.__name__}")
    return items
