"""Thoughts and tool calls in /v1/chat/completions, through real processes and OpenAI's client."""

import json

import openai
import pytest

from tests.support.chat_families import NOW, QUESTION, TIDE
from tests.support.cued_model import call, cued_model
from tests.support.programs import Cluster

THOUGHT = f"The moon is full, so springs. Perhaps {call('tide', port='Oban')} No, further south."
BERTH = "Cork, berth " + " ".join(map(str, range(100, 220)))  # Long enough to kill a worker in.
SCRIPT = [
    (["High water?"], f"<think>{THOUGHT}</think>\n\n{call('tide', port=BERTH)}"),
    (["further south", "4.1"], "<think>Round that down.</think>About 4 m."),
    (["In JSON"], f'<think>{THOUGHT}</think>{{"port": "Cobh"}}'),
]
IN_JSON = {
    "messages": [{"role": "user", "content": "In JSON"}],
    "response_format": {"type": "json_object"},
    "tools": [],
}
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(cued_model(tmp_path_factory.mktemp("thinker"), SCRIPT)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def api(cluster):
    return cluster.route([], [cluster.worker("decode")], served_model_name="m").wait_until_ready()


def chat(api, stream, messages=QUESTION, on_delta=lambda _: None, **fields):
    """The reply's message as a dict, its finish reason and its usage."""
    fields = {"model": "m", "messages": messages, "tools": [TIDE], **fields}
    fields |= {"temperature": 0, "max_tokens": 400}
    with openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0) as client:
        if not stream:
            reply = client.chat.completions.create(**fields)
            return reply.choices[0].message.to_dict(), reply.choices[0].finish_reason, reply.usage
        message, calls = {"role": "assistant"}, []
        options = {"stream": True, "stream_options": {"include_usage": True}}
        chunks = client.chat.completions.create(**options, **fields)
        for chunk in chunks:
            for choice in chunk.choices:
                delta, reason = choice.delta.to_dict(), choice.finish_reason
                on_delta(delta)
                for key in ("content", "reasoning", "reasoning_content"):
                    message[key] = message.get(key, "") + (delta.get(key) or "")
                for piece in delta.get("tool_calls", []):
                    if "id" in piece:
                        calls.append(piece)
                    else:
                        calls[-1]["function"]["arguments"] += piece["function"]["arguments"]
        return message | {"tool_calls": calls}, reason, chunk.usage


def assert_calls_for_cork(message, reason):
    assert message["reasoning"] == message["reasoning_content"] == THOUGHT
    assert [json.loads(each["function"]["arguments"]) for each in message["tool_calls"]] == [
        {"port": BERTH}
    ]
    assert (message["content"] or "", reason) == ("", "tool_calls")


@streamed_or_not
def test_a_loop_of_thought_call_result_and_answer(api, stream):
    message, reason, usage = chat(api, stream)
    assert_calls_for_cork(message, reason)
    assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens / 2
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "4.1"}
    # The model gives this answer only if its earlier thoughts are in the prompt.
    answer, reason, _ = chat(api, stream, [*QUESTION, message, result], stop=["down"])
    assert (answer["reasoning"], answer["content"]) == ("Round that down.", "About 4 m.")
    assert reason == "stop"


@streamed_or_not
def test_the_model_thinks_before_an_answer_in_json(api, stream):
    message, *_ = chat(api, stream, **IN_JSON)
    assert message["reasoning"] == THOUGHT
    assert message["content"] == '{"port": "Cobh"}'


def test_the_model_thinks_before_a_call_that_it_must_make(api):
    message, reason, _ = chat(api, False, tools=[NOW], tool_choice="required")
    assert (message["reasoning"], reason) == (THOUGHT, "tool_calls")
    assert message["tool_calls"][0]["function"]["name"] == "now"


@pytest.mark.slow
def test_the_flags_reach_the_router(cluster):
    flags = {"reasoning_parser": "none", "tool_call_parser": "mistral", "served_model_name": "m"}
    api = cluster.route([], [cluster.worker("decode")], **flags).wait_until_ready()
    message, *_ = chat(api, False)
    assert message == {"role": "assistant", "content": SCRIPT[0][1]}


def in_a_thought(deltas):
    return "reasoning" in deltas[-1]


def in_a_held_call(deltas):
    return deltas[-8:] == [{"content": ""}] * 8


def chat_while_killing(cluster, deaths, **fields):
    """Kill the stream's worker once at each of `deaths`, which test the deltas so far."""
    count = len(deaths)
    workers = [cluster.worker("decode", enable_fault_injection=True) for _ in range(count + 1)]
    api = cluster.route([], workers, served_model_name="m").wait_until_ready()
    programs = {f"decode-{at}": worker for at, worker in enumerate(workers)}
    for name in programs:
        api.wait_for_state(name, "ready")
        api.pace(name, 0.03)

    deltas = []

    def kill_the_worker(delta):
        deltas.append(delta)
        if deaths and deaths[0](deltas):
            [busy] = [name for name, each in api.workers().items() if each["load"]["requests"]]
            programs[busy].kill()
            deaths.pop(0)

    reply = chat(api, True, on_delta=kill_the_worker, **fields)
    assert api.failovers() == count
    return reply


@pytest.mark.slow
def test_workers_killed_in_a_thought_and_in_a_call_change_nothing(cluster, api):
    message, reason, usage = chat_while_killing(cluster, [in_a_thought, in_a_held_call])
    assert_calls_for_cork(message, reason)
    undisturbed = chat(api, True)[2]
    assert usage.completion_tokens == undisturbed.completion_tokens
    assert usage.completion_tokens_details == undisturbed.completion_tokens_details


@pytest.mark.slow
def test_a_grammar_still_waits_for_the_end_of_the_thoughts_after_a_failover(cluster):
    message, *_ = chat_while_killing(cluster, [in_a_thought], **IN_JSON)
    assert (message["reasoning"], message["content"]) == (THOUGHT, '{"port": "Cobh"}')
