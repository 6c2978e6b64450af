"""/tokenize and /detokenize answer as vLLM's do, with the tokens that a request would have."""

import pytest

from tests.support.lone_router import running_router
from tests.support.models import EOS, VOCAB_SIZE, byte_tokenizer

TOKENIZER = byte_tokenizer()
MESSAGES = [{"role": "user", "content": "é<|end|>"}]


@pytest.fixture(scope="module")
def send(tiny, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(
        "{{ messages[0].content }}{{ eos_token }}{{ tail }}{{ '?' if add_generation_prompt }}"
    )
    with running_router(tiny(), "--chat-template", template, "--context-length", 64) as send:
        yield send


def test_a_prompt_goes_to_tokens_and_back_even_if_it_is_longer_than_the_context(send):
    text = "Grüße 😀<|end|>" * 20
    ids = TOKENIZER.encode(text).ids
    reply = send("POST /tokenize", {"prompt": text}).json()
    assert reply == {"count": len(ids), "max_model_len": 64, "tokens": ids, "token_strs": None}
    assert send("POST /detokenize", {"tokens": ids}).json() == {"prompt": text}
    named = send("POST /tokenize", {"prompt": " a<|end|>", "return_token_strs": True}).json()
    assert named["token_strs"] == ["Ġ", "a", "<|end|>"]
    assert send("POST /tokenize", {"prompt": ""}).json()["count"] == 0
    assert send("POST /detokenize", {"tokens": []}).json() == {"prompt": ""}


def test_messages_are_rendered_with_the_template_of_the_flag(send):
    body = {"messages": MESSAGES, "chat_template_kwargs": {"tail": "!"}}
    tokens = send("POST /tokenize", body).json()["tokens"]
    assert TOKENIZER.decode(tokens, skip_special_tokens=False) == "é<|end|><|end|>!?"
    assert tokens.count(EOS) == 1
    shorter = send("POST /tokenize", {**body, "add_generation_prompt": False}).json()["tokens"]
    assert shorter == tokens[:-1]


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("tokenize", {}, 400, "either prompt or messages"),
        ("tokenize", {"prompt": "a", "messages": MESSAGES}, 400, "either prompt or messages"),
        ("tokenize", {"prompt": [1]}, 400, "prompt"),
        ("tokenize", {"messages": [{"role": "user"}]}, 400, "messages.0.content"),
        ("tokenize", {"prompt": "a", "model": "other"}, 404, "does not exist"),
        ("tokenize", {"prompt": "é" * 600_000}, 400, "over 1048576 bytes"),
        ("detokenize", {"tokens": [VOCAB_SIZE]}, 400, "out of range"),
        ("detokenize", {"tokens": [-1]}, 400, "out of range"),
        ("detokenize", {"tokens": [2**70]}, 400, "out of range"),
        ("detokenize", {"tokens": [EOS] * 400_000}, 400, "over 2097152 characters"),
        ("detokenize", {"tokens": [1], "model": "other"}, 404, "does not exist"),
    ],
)
def test_a_bad_body_gets_an_error_that_names_the_cause(send, route, body, status, words):
    reply = send(f"POST /{route}", body)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True)


def test_a_prompt_that_is_too_long_gets_the_error_that_agents_recognize(send):
    for route, body in (
        ("completions", {"prompt": "x" * 65}),
        ("completions", {"prompt": "x", "max_tokens": 64}),
        ("chat/completions", {"messages": [{"role": "user", "content": "x" * 3_000_000}]}),
    ):
        error = send(f"POST /v1/{route}", body).json()["error"]
        assert error["code"] == "context_length_exceeded"
        assert "maximum context length is 64 tokens" in error["message"]
