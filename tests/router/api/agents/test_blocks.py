"""Any run of deltas becomes a well-formed stream of blocks, in both APIs."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.common.errors import UnavailableError
from kvrelay.router.api.agents.messages.body import MessagesBody
from kvrelay.router.api.agents.messages.dialect import MessagesDialect
from kvrelay.router.api.agents.responses.dialect import ResponsesDialect
from kvrelay.router.output.delta import Delta, ToolCallDelta, Usage
from kvrelay.router.request.parsed import ReplyOptions

HI = [{"role": "user", "content": "Hi"}]
PIECES = st.text("a \n", max_size=2)
# Each step has thoughts, text, whether a call starts, and a piece of the current call's arguments.
STEPS = st.lists(st.tuples(PIECES, PIECES, st.booleans(), PIECES), max_size=8)


def formatter(api):
    if api == "responses":
        dialect = ResponsesDialect()
        body = {"input": HI, "tools": [{"type": "function", "name": "f"}]}
    else:
        dialect, body = MessagesDialect(MessagesBody), {"messages": HI, "max_tokens": 9}
    dialect.read_body(json.dumps(body).encode())
    options = ReplyOptions(True, True, False, False, False, None)
    return dialect.reply_format("id", "tiny", options, Usage(1))


def events_of(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: ")]


def as_step(event):
    """("open", index, kind), ("add", index, text), ("close", index, None) or None."""
    match event:
        case {"type": "response.output_item.added", "output_index": index, "item": item}:
            return "open", index, item["type"]
        case {"type": "content_block_start", "index": index, "content_block": block}:
            return "open", index, block["type"]
        case {"output_index": index, "delta": text}:
            return "add", index, text
        case {
            "index": index,
            "delta": {"text": text} | {"thinking": text} | {"partial_json": text},
        }:
            return "add", index, text
        case {"type": "response.output_item.done", "output_index": index}:
            return "close", index, None
        case {"type": "content_block_stop", "index": index}:
            return "close", index, None


def blocks_of(events):
    """Each block's type and text. Only one block may be open, and none at the end."""
    blocks, is_open = [], False
    for step, index, value in filter(None, map(as_step, events)):
        assert (is_open, index) == (
            (False, len(blocks)) if step == "open" else (True, len(blocks) - 1)
        )
        is_open = step != "close"
        if step == "open":
            blocks.append([value, ""])
        elif step == "add":
            blocks[-1][1] += value
    assert not is_open
    return blocks


@pytest.mark.parametrize(
    ("api", "types"),
    [
        ("responses", ("reasoning", "message", "function_call")),
        ("messages", ("thinking", "text", "tool_use")),
    ],
)
@given(steps=STEPS)
def test_nothing_but_blanks_is_lost_and_each_call_keeps_its_arguments(api, types, steps):
    reply, stream, arguments = formatter(api), b"", []
    for thoughts, text, starts_call, piece in steps:
        calls = []
        if starts_call:
            arguments.append(piece)
            calls.append(ToolCallDelta(len(arguments) - 1, piece, f"call_{len(arguments)}", "f"))
        elif arguments:
            arguments[-1] += piece
            calls.append(ToolCallDelta(len(arguments) - 1, piece))
        stream += reply.chunk(0, Delta(text, calls=calls, reasoning=thoughts))
    stream += reply.chunk(0, Delta("", finish_reason="stop")) + reply.stream_end()
    blocks = blocks_of(events_of(stream))
    thoughts, texts, calls = ([text for kind, text in blocks if kind == each] for each in types)
    assert calls == arguments
    for column, written in enumerate([thoughts, texts]):
        assert all(text.strip() for text in written)
        assert "".join(written).count("a") == sum(step[column].count("a") for step in steps)


def test_a_call_is_incomplete_only_if_its_arguments_are():
    calls = [ToolCallDelta(0, '{"a": "b', "call_1", "f"), ToolCallDelta(1, "{}", "call_2", "f")]
    whole = formatter("responses").whole_choice(0, Delta("", calls=calls, finish_reason="length"))
    assert [item["status"] for item in json.loads(whole)["output"]] == ["incomplete", "completed"]


@pytest.mark.parametrize(
    ("api", "sign_of_life"), [("responses", "response.in_progress"), ("messages", "ping")]
)
def test_a_stream_is_kept_alive_while_a_call_is_held_back(api, sign_of_life, monkeypatch):
    seconds = iter([0, 0, 4, 6, 7, 12])
    clock = SimpleNamespace(monotonic=lambda: next(seconds))
    monkeypatch.setattr("kvrelay.router.api.agents.blocks.time", clock)
    reply = formatter(api)
    _, *chunks = (events_of(reply.chunk(0, Delta("", [1]))) for _ in range(5))
    assert [[event["type"] for event in chunk] for chunk in chunks] == [[], [sign_of_life]] * 2


def test_an_answer_keeps_its_leading_blanks():
    reply = formatter("messages")
    deltas = Delta("\n"), Delta("  "), Delta("pass", finish_reason="stop")
    stream = b"".join(reply.chunk(0, delta) for delta in deltas)
    assert blocks_of(events_of(stream)) == [["text", "\n  pass"]]


def test_a_stream_that_fails_before_its_first_token_still_begins_and_names_the_cause():
    error = UnavailableError("no worker")
    responses, messages = (
        events_of(formatter(api).stream_error(error)) for api in ("responses", "messages")
    )
    names = "response.created", "response.in_progress", "error", "response.failed"
    assert [(event["sequence_number"], event["type"]) for event in responses] == [*enumerate(names)]
    assert responses[-1]["response"]["error"] == {"code": "server_error", "message": "no worker"}
    assert [event["type"] for event in messages] == ["message_start", "error"]
    assert messages[-1]["error"] == {"type": "api_error", "message": "no worker"}
