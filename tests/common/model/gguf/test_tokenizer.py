"""The tokenizer that is rebuilt from a GGUF file, against the tokenizer that the file came from."""

import io
import json
import random
import unicodedata
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.model.source import open_model
from kvrelay.common.model.tokenizer.auto import load_auto_tokenizer
from kvrelay.common.model.tokenizer.chat_template import built_in_template
from tests.support.gguf_files import vocabulary_keys, write_gguf
from tests.support.models import EOS

LICENSE = (Path(__file__).parents[4] / "LICENSE").read_text()
PIECES = [
    *(" ", "  ", " " * 9, "\n", "\n\n", "\t", "\r\n", "12345", "  7", "3.14", "...\n/", "I'LL"),
    *("é", "e\u0301", "世界", "🙂", "нещо", "camelCaseWORD", "it's", "aaaaa"),
]


def sample_texts(*extra_pieces):
    dice = random.Random(0)
    pieces = [*PIECES, *extra_pieces]
    pieces += [LICENSE[(at := dice.randrange(9000)) : at + dice.randrange(40)] for _ in range(30)]
    return ["".join(dice.choices(pieces, k=dice.randint(1, 8))) for _ in range(200)]


@pytest.fixture
def rebuilt(tiny, tmp_path):
    """Put the given keys into a GGUF file, and load its tokenizer as the router does."""

    def load(keys, family="llama", **changes):
        size = len(keys.get("tokenizer.ggml.tokens", range(EOS + 1)))
        model = tiny(family, vocab_size=size, hidden_size=12, num_hidden_layers=1, **changes)
        path = write_gguf(model, tmp_path / "model.gguf", metadata=keys).folder
        source = open_model(ModelSettings(str(path)))
        tokenizer = load_auto_tokenizer(source.folder, source.tokenizer)
        tokenizer.generation = json.loads((source.folder / "generation_config.json").read_text())
        return tokenizer

    return load


def ggml(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def test_smollm_gets_the_ids_and_the_chat_of_its_own_tokenizer(rebuilt, smollm):
    """transformers has a tokenizer class for Qwen2, which must not replace the file's rules."""
    tokenizer = rebuilt(vocabulary_keys(smollm.folder, 49152), family="qwen2")
    original = tokenizers.Tokenizer.from_file(str(smollm.folder / "tokenizer.json"))
    for text in sample_texts("<|im_start|>", "<|im_end|>"):
        assert tokenizer.encode(text) == (ids := original.encode(text).ids)
        assert tokenizer.decode(ids, skip_special_tokens=True) == original.decode(ids)
    chat = [{"role": "user", "content": "What is 12 + 345?"}]
    expected = transformers.AutoTokenizer.from_pretrained(smollm.folder).apply_chat_template(chat)
    assert tokenizer.apply_chat_template(chat) == expected
    assert tokenizer.generation["eos_token_id"] == [0, 2]


@pytest.mark.parametrize("name", ["llama-bpe", "dbrx", "qwen2", "qwen35", "gpt-4o", "tekken"])
def test_each_pre_tokenizer_splits_words_as_in_transformers(rebuilt, name):
    ours = rebuilt(ggml(pre=name)).backend_tokenizer.pre_tokenizer
    pattern = tokenizers.Regex(GGUF_PRE_TOKENIZER_SPLITS[name])
    theirs = tokenizers.pre_tokenizers.Split(pattern, "isolated")
    for text in sample_texts():
        [found, expected] = [[at for _, at in way.pre_tokenize_str(text)] for way in (ours, theirs)]
        assert found == expected


def test_deepseek_v3_splits_off_digits_and_chinese_but_keeps_a_dot_with_its_word(rebuilt):
    words = ["a", ".py", " ", "123", "45", "世界の", "x", "'s", " (", "e\u0301", ");\n", " ", " Ok"]
    ours = rebuilt(ggml(pre="deepseek-v3")).backend_tokenizer.pre_tokenizer
    text = "".join(words)
    assert [text[start:end] for _, (start, end) in ours.pre_tokenize_str(text)] == words


def test_qwen_composes_accents_and_llama_3_takes_known_words_whole(rebuilt, tiny):
    keys = vocabulary_keys(tiny().folder, EOS + 1)
    keys["tokenizer.ggml.tokens"] += ["ab", "abc"]
    keys["tokenizer.ggml.token_type"] += [1, 1]
    keys |= ggml(merges=["a b"], bos_token_id=257)
    qwen, llama = (rebuilt(keys | ggml(pre=name)) for name in ("qwen2", "llama-bpe"))
    assert (qwen.tokenize("abc"), llama.tokenize("abc")) == (["ab", "c"], ["abc"])
    decomposed = unicodedata.normalize("NFD", "é")
    assert qwen.encode(decomposed) == qwen.encode("é")
    assert llama.encode(decomposed) != llama.encode("é")


@pytest.mark.parametrize(
    ("keys", "before", "after"),
    [
        ({}, [], []),
        ({"add_bos_token": True}, [257], []),
        ({"add_eos_token": True}, [], [EOS]),
        ({"pre": "llama-bpe"}, [257], []),
        ({"pre": "llama-bpe", "add_bos_token": False}, [], []),
    ],
)
def test_bos_and_eos_are_added_as_the_file_says(rebuilt, keys, before, after):
    tokenizer = rebuilt(ggml(bos_token_id=257, **keys))
    [letter] = tokenizer.encode("a", add_special_tokens=False)
    assert tokenizer.encode("a") == [*before, letter, *after]


def test_token_types_decide_what_is_special_and_what_stops(rebuilt, tiny):
    keys = vocabulary_keys(tiny().folder, EOS + 1)
    added = {
        "<think>": 4,
        "[PAD260]": 5,
        "</s>": 4,
        "<end_of_turn>": 4,
        "<|endoftext|>": 3,
        "<x>": 3,
    }
    keys["tokenizer.ggml.tokens"] += added.keys()
    keys["tokenizer.ggml.token_type"] += added.values()
    comma = keys["tokenizer.ggml.tokens"].index(",")
    tokenizer = rebuilt(keys | ggml(eot_token_id=264, padding_token_id=comma))
    ids = tokenizer.encode("<think>,</s><end_of_turn><|endoftext|><x>")
    assert ids == [259, comma, 261, 262, 263, 264]
    assert tokenizer.decode([260, *ids], skip_special_tokens=True) == "<think>,</s>"
    assert tokenizer.generation["eos_token_id"] == [EOS, 262, 263, 264]


def test_gpt_oss_stops_after_an_answer_or_a_call_but_not_after_its_thoughts(rebuilt, tiny):
    keys = vocabulary_keys(tiny().folder, EOS + 1)
    assert keys["tokenizer.ggml.tokens"][EOS] == "<|end|>"
    keys["tokenizer.ggml.tokens"] += ["<|return|>", "<|call|>"]
    keys["tokenizer.ggml.token_type"] += [3, 3]
    assert rebuilt(keys | ggml(eos_token_id=259)).generation["eos_token_id"] == [259, 260]


def test_gemma_4_gets_the_ids_the_control_tokens_and_the_stops_of_its_original(rebuilt):
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    lines = LICENSE.replace(" ", "▁").splitlines(keepends=True)
    trained.train_from_iterator(lines, tokenizers.trainers.BpeTrainer(vocab_size=500))
    learned = json.loads(trained.to_str())["model"]
    types = dict.fromkeys(("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<turn|>"), 3)
    types |= dict.fromkeys(("<|tool_response>", "<|tool_call>", '<|"|>'), 4)
    controls = list(types)
    types |= {f"<0x{byte:02X}>": 6 for byte in range(256)} | dict.fromkeys(learned["vocab"], 1)
    original = transformers.GemmaTokenizer(
        {token: at for at, token in enumerate(types)},
        [tuple(pair) for pair in learned["merges"]],
        extra_special_tokens=controls,
    )
    tokenizer = rebuilt(
        ggml(model="gemma4", pre=None, tokens=list(types), token_type=list(types.values()))
        | ggml(merges=[" ".join(pair) for pair in learned["merges"]])
        | ggml(eos_token_id=1, bos_token_id=2, add_bos_token=False)
    )
    for text in sample_texts(*controls):
        ids = [2, *original.encode(text, add_special_tokens=False)]
        assert tokenizer.encode(text) == ids
        texts = {way.decode(ids, skip_special_tokens=True) for way in (tokenizer, original)}
        assert len(texts) == 1
    assert tokenizer.generation["eos_token_id"] == [1, 5, 6]


def test_deepseek_v32_gets_the_built_in_template_unless_its_file_has_one(rebuilt):
    model = {"family": "deepseek_v32", "first_k_dense_replace": 0}
    assert rebuilt({"tokenizer.chat_template": "own"}, **model).chat_template == "own"
    found = rebuilt({"tokenizer.chat_template": None}, **model).chat_template
    assert found == built_in_template("deepseek_v32") is not None
    assert rebuilt({"tokenizer.chat_template": None}).chat_template is None


def test_named_templates_and_sampling_defaults_come_from_the_file(rebuilt):
    tokenizer = rebuilt(
        {
            "tokenizer.chat_template": "plain{{ eos_token }}",
            "tokenizer.chat_template.tool_use": "tools",
            "general.sampling.temp": 0.6,
            "general.sampling.top_k": 20,
        }
    )
    chat, tools = [{"role": "user", "content": ""}], [{"type": "function"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "plain<|end|>"
    assert tokenizer.apply_chat_template(chat, tools, tokenize=False) == "tools"
    assert tokenizer.generation == {"temperature": 0.6, "top_k": 20, "eos_token_id": [EOS]}


@pytest.mark.parametrize("style", ["llama", "llama without scores", "gemma"])
def test_a_sentencepiece_vocabulary_gets_sentencepieces_ids(rebuilt, style):
    """Gemma adds no space before a text, and has runs of spaces as user-defined tokens."""
    user_defined = ["▁▁", "▁▁▁", "<b>"] if style == "gemma" else []
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line.strip() for line in LICENSE.splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=style != "gemma",
        user_defined_symbols=user_defined,
        num_threads=1,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = original.id_to_piece(list(range(900)))
    types = [2, 3, 3, *[4] * len(user_defined), *[6] * 256]
    keys = ggml(
        model="llama",
        pre="default",
        tokens=[p.replace("▁", " ") if p in user_defined else p for p in pieces],
        token_type=types + [1] * (900 - len(types)),
        scores=[-1000.0 if "without" in style else original.get_score(n) for n in range(900)],
        add_space_prefix=False if style == "gemma" else None,
        eos_token_id=None,
    )
    tokenizer = rebuilt(keys)
    for text in sample_texts("<b>"):
        assert tokenizer.encode(text) == (ids := original.encode(text, add_bos=True))
        assert tokenizer.decode(ids, skip_special_tokens=True) == text
    assert tokenizer.encode("a</s>")[-1:] == tokenizer.generation["eos_token_id"] == [2]
