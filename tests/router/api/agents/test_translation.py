"""What chat request each API's request becomes, and which requests are refused."""

import codecs
import json

import pytest

from kvrelay.common.errors import InvalidRequestError, KvrelayError
from kvrelay.router.api.agents.conversation import OMITTED_MEDIA
from kvrelay.router.api.agents.messages.body import MessagesBody
from kvrelay.router.api.agents.messages.dialect import MessagesDialect
from kvrelay.router.api.agents.responses.dialect import ResponsesDialect
from kvrelay.router.request.body.limits import MAX_SCHEMA_BYTES, MAX_TOOLS

HI = {"role": "user", "content": "Hi"}
HUGE_SCHEMA = {"type": "object", "description": "x" * MAX_SCHEMA_BYTES}


def translate(dialect, body):
    try:
        return dialect.read_body(codecs.BOM_UTF8 + json.dumps(body).encode())
    except KvrelayError as error:
        dialect.rename_field(error)
        raise


def responses(**fields):
    return translate(ResponsesDialect(), {"input": "Hi", **fields})


def messages(**fields):
    return translate(MessagesDialect(MessagesBody), {"messages": [HI], "max_tokens": 9, **fields})


def turns(chat):
    return [(message.role, message.content) for message in chat.messages]


def text(words):
    return {"type": "text", "text": words}


def function(name, **fields):
    return {"type": "function", "name": name, **fields}


def namespace(*tools):
    return {"type": "namespace", "name": "sea", "tools": list(tools)}


def test_both_apis_make_the_same_chat_of_the_same_conversation():
    ports = {"a": "Cork", "b": "Oban"}
    from_responses = responses(
        instructions="One.",
        input=[
            {"role": "developer", "content": [{"type": "input_text", "text": "Two."}]},
            HI,
            {"role": "developer", "content": "Late."},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "reasoning", "summary": [], "encrypted_content": "of another server"},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
            *(
                {"type": "function_call", "call_id": i, "name": "tide", "arguments": arguments}
                for i, arguments in ((i, json.dumps({"port": ports[i]})) for i in ports)
            ),
            {"type": "function_call_output", "call_id": "a", "output": "4 m"},
            {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_image"}]},
            {"role": "system", "content": "Later."},
            {"role": "user", "content": "Well?"},
        ],
    )
    calls = [
        {"type": "tool_use", "id": i, "name": "tide", "input": {"port": ports[i]}} for i in ports
    ]
    thoughts = [{"type": "thinking", "thinking": "Hm."}, {"type": "redacted_thinking", "data": "x"}]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "4 m"},
        {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "image"}]},
    ]
    from_messages = messages(
        system=[text("x-anthropic-billing-header: cch=1;"), text("One."), text("Two.")],
        messages=[
            HI,
            {"role": "system", "content": "Late."},
            {"role": "assistant", "content": [*thoughts, text("Looking."), *calls]},
            {"role": "user", "content": results},
            {"role": "system", "content": "Later."},
            {"role": "user", "content": "Well?"},
        ],
    )
    assert from_responses.messages == from_messages.messages
    assert turns(from_messages) == [
        ("system", "One.\n\nTwo."),
        ("user", "Hi\n\nLate."),
        ("assistant", "Looking."),
        ("tool", "4 m"),
        ("tool", f"{OMITTED_MEDIA}\n\nLater."),
        ("user", "Well?"),
    ]
    assistant, *results = (message.for_template() for message in from_messages.messages[2:5])
    assert assistant["reasoning_content"] == "Hm."
    assert {c["id"]: c["function"]["arguments"]["port"] for c in assistant["tool_calls"]} == ports
    assert [result["tool_call_id"] for result in results] == list(ports)


def test_a_billing_line_is_dropped_only_from_the_top_of_system_text():
    line = "x-anthropic-billing-header: 1"
    chat = messages(system=f"{line}\nSee {line}", messages=[{"role": "user", "content": line}])
    assert turns(chat) == [("system", f"See {line}"), ("user", line)]


def test_a_failed_result_says_so_and_goes_before_the_text_beside_it():
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No port", "is_error": True}
    chat = messages(messages=[{"role": "user", "content": [text("Retry."), result]}])
    assert turns(chat) == [("tool", "The tool failed.\n\nNo port"), ("user", "Retry.")]


def test_a_deferred_tool_is_described_once_where_it_is_first_named():
    tide = {"name": "tide", "input_schema": {"title": "Tides"}, "defer_loading": True}
    added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "tide"}}
    history = [HI, {"role": "system", "content": [added, added]}]
    chat = messages(messages=history, tools=[tide, {"name": "search", "input_schema": {}}])
    assert [tool.function.name for tool in chat.offered_tools] == ["search"]
    assert [function.name for function in chat.callable_functions.values()] == ["tide", "search"]
    assert chat.messages[0].content.count("Tides") == 1
    assert len(messages(tools=[tide]).offered_tools) == 1


def test_the_model_continues_an_answer_that_the_client_has_begun():
    begun, empty = (messages(messages=[HI, {"role": "assistant", "content": c}]) for c in ("{", ""))
    assert (begun.continue_final_message, turns(begun)[-1]) == (True, ("assistant", "{"))
    assert (empty.continue_final_message, turns(empty)) == (None, [("user", "Hi")])


def test_effort_and_the_thinking_switch_reach_the_chat():
    assert responses(reasoning={"effort": "low", "summary": "auto"}).reasoning_effort == "low"
    chat = messages(output_config={"effort": "low"}, thinking={"type": "disabled"})
    assert (chat.reasoning_effort, chat.chat_template_kwargs["enable_thinking"]) == ("low", False)
    assert messages().chat_template_kwargs is None


@pytest.mark.parametrize("api", [responses, messages])
def test_the_fields_of_chat_work_or_are_refused_as_in_chat(api):
    fields = {"cache_salt": "team", "seed": 3, "top_k": 5, "temperature": 0.5, "top_p": 0.9}
    fields["priority"] = -2
    assert api(**fields).model_dump(include=set(fields)) == fields
    for name, value in {
        "n": 2,
        "top_logprobs": 1,
        "use_beam_search": True,
        "priority": 0.5,
    }.items():
        with pytest.raises(InvalidRequestError, match=name):
            api(**{name: value})


def test_an_earlier_call_keeps_the_name_and_arguments_that_the_model_wrote():
    call = {"type": "custom_tool_call", "call_id": "a", "name": "log", "namespace": "sea"}
    tools = [namespace({"type": "custom", "name": "log"})]
    chat = responses(input=[{**call, "input": "calm"}], tools=tools)
    called, offered = chat.messages[0].tool_calls[0].function, chat.tools[0].function
    assert (called.name, list(called.arguments)) == (offered.name, offered.parameters["required"])


REFUSALS = [
    (responses, {"store": True}, "store", "stores nothing"),
    (responses, {"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
    (responses, {"conversation": {"id": "c"}}, "conversation", "stores nothing"),
    (responses, {"background": True}, "background", "stores nothing"),
    (responses, {"prompt": {"id": "p"}}, "prompt", "stores nothing"),
    (responses, {"input": [HI, {"type": "item_reference", "id": "x"}]}, "input.1", "stored item"),
    (responses, {"input": [{"id": "msg_1"}]}, "input.0", "stored item"),
    (responses, {"input": []}, "input", "at least 1"),
    (responses, {"input": [{"type": ["message"]}]}, "input.0", "not supported"),
    (responses, {"input": [{"type": "function_call"}]}, "input.0.call_id", "required"),
    (
        responses,
        {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
        "input.0.content.0",
        "'input_image' is not supported",
    ),
    (responses, {"include": ["message.output_text.logprobs"]}, "include", "chat/completions"),
    (responses, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
    (responses, {"tools": [{"type": "file_search"}]}, "tools.0", "not supported"),
    (responses, {"tools": [{"type": "web_search"}]}, "tools", "cannot search"),
    (responses, {"tool_choice": {"type": "web_search"}}, "tool_choice", "not supported"),
    (
        responses,
        {"tools": [function("a"), namespace(function("b", parameters=HUGE_SCHEMA))]},
        "tools.1.tools.0.parameters",
        "KiB",
    ),
    (
        responses,
        {"tools": [namespace(*(function(f"f{i}") for i in range(MAX_TOOLS + 1)))]},
        "tools",
        f"at most {MAX_TOOLS}",
    ),
    (responses, {"tools": [function("sea__a"), namespace(function("a"))]}, "tools", "same name"),
    (messages, {"max_tokens": None}, "max_tokens", "integer"),
    (messages, {"messages": [{"role": "user", "content": []}]}, "messages", "at least 1"),
    (
        messages,
        {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
        "messages.0.content.0",
        "'image' is not supported",
    ),
    (messages, {"tools": [{"type": "web_search_20250305"}]}, "tools.0", "not supported"),
    (
        messages,
        {"tools": [{"name": "a", "input_schema": HUGE_SCHEMA}]},
        "tools.0.input_schema",
        "KiB",
    ),
    (messages, {"tool_choice": {"type": "tool"}}, "tool_choice.name", "required"),
    (messages, {"tool_choice": {"type": "any"}}, "tool_choice", "needs tools"),
    (messages, {"mcp_servers": [{}]}, "mcp_servers", "at most 0"),
]


@pytest.mark.parametrize(("api", "fields", "param", "words"), REFUSALS)
def test_a_refusal_names_the_field_that_the_client_sent(api, fields, param, words):
    with pytest.raises(InvalidRequestError, match=words) as refusal:
        api(**fields)
    assert refusal.value.param == param
    assert str(refusal.value).startswith(f"{param}: ")
