"""From a request's body and a worker's tokens to the reply's text and offsets."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.model.source import open_model
from kvrelay.router.request.body.bodies import CompletionBody
from kvrelay.router.request.parser import RequestParser
from kvrelay.router.workers.job import TokenLogprob, TokenUpdate
from tests.support.models import byte_tokenizer

BYTES = byte_tokenizer()


def parse_prompt(folder, **body):
    parser = RequestParser(open_model(ModelSettings(str(folder))))
    return parser.parse("r", CompletionBody.parse(json.dumps(body).encode())).prompts[0]


@pytest.mark.parametrize(
    ("said", "options", "text", "reason"),
    [
        ("ab<|start|>cd", {"stop": "<|start|>"}, "ab", "stop"),
        ("a\n<|start|>user!", {"stop": "\n<|start|>user"}, "a", "stop"),
        ("a<|start|>us<|start|>user!", {"stop": "<|start|>user"}, "aus", "stop"),
        ("a<|start|>use", {"stop": "<|start|>user"}, "ause", "length"),
        ("a<|start|>b", {"stop": "x<|start|>"}, "ab", "length"),
        ("a<|pad|>bc", {"stop": ["<|start|>", "pad", "ab"]}, "", "stop"),
        ("a<|end|>b", {"stop": "<|end|>", "ignore_eos": True}, "a", "stop"),
        ("<|start|>a<|start|>b", {"stop": "<|start|>", "min_tokens": 2}, "a", "stop"),
        ("a<|start|>b", {"stop": "<|start|>", "skip_special_tokens": False}, "a", "stop"),
        (
            "<|start|>a<|start|>bc",
            {"stop": "<|start|>b", "include_stop_str_in_output": True},
            "a<|start|>b",
            "stop",
        ),
    ],
)
def test_a_stop_string_may_name_a_special_token(tiny, said, options, text, reason):
    output, deltas = parse_prompt(tiny().folder, prompt="x", **options).choices[0].output, []
    tokens = BYTES.encode(said).ids
    for count, token in enumerate(tokens, 1):
        last = "length" if count == len(tokens) else ""
        deltas.append(output.add(TokenUpdate(token_ids=[token], finish_reason=last)))
        if deltas[-1].finish_reason:
            break
    assert ("".join(delta.text for delta in deltas), deltas[-1].finish_reason) == (text, reason)


def sentencepiece(*, legacy):
    vocab = {name: at for at, name in enumerate(["▁", "a", "b", "▁a", "▁b"])}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "b")]))
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    spaces = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*spaces, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 5)])
    return tokenizer


def byte_level(**parts):
    tokenizer = byte_tokenizer()
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "prompt", "spans"),
    [
        (sentencepiece(legacy=False), " a b a", ["", " a", " b", " a"]),
        (sentencepiece(legacy=False), "a b<s>a", ["", "a", " b", "<s>", "a"]),
        (sentencepiece(legacy=True), " a b", ["", "", " a", " b"]),
        (sentencepiece(legacy=True), [0, 3, 4], ["", " a", " b"]),
        (byte_level(normalizer=normalizers.NFC()), "e\u0301xy", ["", "e\u0301", "x", "y"]),
        (byte_level(post_processor=processors.ByteLevel()), "a  b", ["a", " ", " ", "b"]),
    ],
)
def test_each_echoed_offset_points_at_its_token(tiny, tmp_path, tokenizer, prompt, spans):
    config = json.loads((tiny().folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"eos_token_id": 0}))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    echo = parse_prompt(tmp_path, prompt=prompt, echo=True, logprobs=0).echo
    delta = echo.delta([TokenLogprob(0)] * len(echo.token_ids))
    offsets = echo.logprobs_format.join(delta.logprobs)["text_offset"]
    ends = [*offsets[1:], len(delta.text)]
    assert [delta.text[start:end] for start, end in zip(offsets, ends, strict=True)] == spans
