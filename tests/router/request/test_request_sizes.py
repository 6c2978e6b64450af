"""Requests that are small to send but costly to serve are refused before the cost is paid."""

import json
from types import SimpleNamespace

import pytest

from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.model.source import ModelSource
from kvrelay.router.api.replies import ReplyFormatter
from kvrelay.router.output.delta import Delta, Usage
from kvrelay.router.request.body import limits
from kvrelay.router.request.body.bodies import ChatBody, CompletionBody
from kvrelay.router.request.parsed import ReplyOptions
from kvrelay.router.request.parser import RequestParser
from kvrelay.router.request.prompt.tokenizer import Tokenizer
from tests.support.models import byte_tokenizer

CONTEXT = 131_072
WORD = "tidewater"  # One token.


@pytest.fixture(scope="module")
def parser(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), byte_tokenizer()
    tokenizer.add_tokens([WORD, " " * 100])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = SimpleNamespace(vocab_size=300)
    return RequestParser(ModelSource("m", folder, config, CONTEXT))


@pytest.fixture
def parse(parser):
    return lambda **fields: parser.parse("id", CompletionBody.parse(json.dumps(fields).encode()))


@pytest.mark.parametrize(
    ("piece", "count"), [("x", 1_500_000), ("é", 700_000), (" ", 10**7), ("x", 10**7)]
)
def test_a_prompt_far_past_the_context_is_not_tokenized_whole(parse, monkeypatch, piece, count):
    sizes, encode = [], Tokenizer.encode

    def counting(tokenizer, text, **options):
        sizes.append(len(text.encode()))
        assert sum(sizes) < 2 * CONTEXT
        return encode(tokenizer, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", counting)
    with pytest.raises(InvalidRequestError, match=f"maximum context length is {CONTEXT}"):
        parse(prompt=piece * count)


def test_a_prompt_that_just_fits_keeps_its_tokens_though_slices_cut_them(parse):
    [prompt] = parse(prompt=WORD * (CONTEXT - 1), max_tokens=1).prompts
    ids = prompt.choices[0].job.prompt_ids
    assert (len(ids), len(set(ids))) == (CONTEXT - 1, 1)


@pytest.mark.parametrize("field", ["messages", "tools", "documents", "chat_template_kwargs"])
def test_a_chat_far_past_the_context_never_reaches_the_template(parser, monkeypatch, field):
    text = "x" * (4 << 20)
    large = {
        "messages": [{"role": "user", "content": text}],
        "tools": [{"function": {"name": "f", "description": text}}],
        "documents": [{"text": text}],
        "chat_template_kwargs": {"text": text},
    }
    body = {"messages": [{"role": "user", "content": "x"}], field: large[field]}
    monkeypatch.delattr(Tokenizer, "render_chat")
    with pytest.raises(InvalidRequestError, match=f"maximum context length is {CONTEXT}"):
        parser.parse("id", ChatBody.parse(json.dumps(body).encode()))


def chat_with_calls(arguments, count):
    calls = [{"function": {"name": "f", "arguments": arguments}}] * count
    body = {"messages": [{"role": "assistant", "tool_calls": calls}]}
    return ChatBody.parse(json.dumps(body).encode())


@pytest.mark.parametrize(
    ("item", "length", "count", "words"),
    [({}, 130_000, 42, "objects, arrays and keys"), (1, 30_000, 42, "values")],
)
def test_json_in_tool_calls_arguments_counts_towards_the_bodys_limits(item, length, count, words):
    arguments = {"a": [item] * length}
    [call] = chat_with_calls(json.dumps(arguments), 1).messages[0].tool_calls
    assert call.function.arguments == arguments
    with pytest.raises(InvalidRequestError, match=words):
        chat_with_calls(json.dumps(arguments), count)


def test_arguments_that_are_nested_too_deeply_stay_a_string():
    arguments = '{"a":' * 65 + "1" + "}" * 65
    assert chat_with_calls(arguments, 1).messages[0].tool_calls[0].function.arguments == arguments


@pytest.mark.parametrize(
    ("param", "most", "make_prompt", "fields"),
    [
        ("echo", limits.MAX_ECHO_CHARS, lambda size: "x" * size, {"echo": True}),
        ("echo", limits.MAX_ECHO_CHARS, lambda size: [70] * size, {"echo": True, "stream": True}),
        (
            "echo",
            limits.MAX_ECHO_SCORED_TOKENS,
            lambda size: [70] * size,
            {"echo": True, "logprobs": 0},
        ),
        ("n", limits.MAX_COPIED_TOKENS, lambda size: [70] * size, {}),
    ],
)
def test_what_n_multiplies_is_bounded(parse, param, most, make_prompt, fields):
    assert parse(prompt=make_prompt(most // 128), n=128, **fields).num_choices == 128
    with pytest.raises(InvalidRequestError, match=str(most)) as refused:
        parse(prompt=make_prompt(most // 128 + 1), n=128, **fields)
    assert refused.value.param == param


def test_biases_times_choices_are_bounded(parse):
    batch = {"prompt": ["x"] * 8, "n": 128}
    assert parse(logit_bias=dict.fromkeys(range(128), 1), **batch).num_choices == 1024
    with pytest.raises(InvalidRequestError, match="logit_bias: its entries times"):
        parse(logit_bias=dict.fromkeys(range(129), 1), **batch)


def test_a_large_reply_is_never_copied_into_one_piece():
    reply = ReplyFormatter(
        "id", "model", ReplyOptions(False, False, False, False, False, None), Usage(1)
    )
    texts = [letter * (1 << 20) for letter in "abc"]
    pieces = reply.whole([reply.whole_choice(at, Delta(text)) for at, text in enumerate(texts)])
    assert max(map(len, pieces)) < 2 << 20
    assert [choice["text"] for choice in json.loads(b"".join(pieces))["choices"]] == texts
