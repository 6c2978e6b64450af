"""Rewrites a conversation's system messages, calls, results and thoughts to fit a chat template."""

from itertools import groupby
from typing import Any

from kvrelay.router.output.call_writer import to_json
from kvrelay.router.output.tool_formats.base import ToolFormat
from kvrelay.router.request.body.chat_fields import THOUGHT_FIELDS

Message = dict[str, Any]


def fold_system_messages(messages: list[Message]) -> list[Message]:
    """For a template that takes a system message only at the start: join the others to neighbors.

    Moving later system text to the start would change the cached prefix. So the text joins the
    message before it, or begins the user's next message if the one before is the assistant's.
    """
    runs: list[list[Message]] = []
    for message in messages:
        head = runs[-1][0]["role"] if runs else "assistant"
        awaits_user = len(runs) > 1 and head == "system"
        role = message["role"]
        if (role == "system" and head != "assistant") or (role == "user" and awaits_user):
            runs[-1].append(message)
        else:
            runs.append([message])
    folded = [run[0] | {"content": "\n\n".join(each["content"] for each in run)} for run in runs]
    for message in folded[1:]:
        if message["role"] == "system":
            message["role"] = "user"
    return folded


def results_in_call_order(messages: list[Message]) -> list[Message]:
    """Sort the results that follow a message by its calls' ids.

    Most templates write no ids, so the model can pair a result with its call only by position.
    """
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        calls = ordered[-1].get("tool_calls", []) if is_result and ordered else []
        places = {call["id"]: at for at, call in enumerate(calls)}
        if len(places) == len(calls) and all(str(m.get("tool_call_id")) in places for m in run):
            run.sort(key=lambda message: places[str(message.get("tool_call_id"))])
        ordered += run
    return ordered


def fit_calls(
    messages: list[Message], tool_format: ToolFormat, *, arguments_as_text: bool
) -> list[Message]:
    """Adapt calls and results to a template that writes them itself. Changes the messages."""
    for message in messages:
        for call in message.get("tool_calls", []):
            call["id"] = tool_format.fit_id(call["id"] or "")
            arguments = call["function"]["arguments"]
            if arguments_as_text and not isinstance(arguments, str):
                call["function"]["arguments"] = to_json(arguments)
            elif tool_format.parameters and isinstance(arguments, str):
                # The call was cut short, and the template takes only an object.
                call["function"]["arguments"] = {"unparsed_arguments": arguments}
        if isinstance(call_id := message.get("tool_call_id"), str):
            message["tool_call_id"] = tool_format.fit_id(call_id)
    return _one_call_per_message(messages) if tool_format.separator is None else messages


def _one_call_per_message(messages: list[Message]) -> list[Message]:
    """Move each call after a message's first into its own message, before the call's result."""
    fitted: list[Message] = []
    waiting: dict[str, Message] = {}  # The moved calls whose results have not come, by id.
    for message in messages:
        if message["role"] != "tool":
            fitted += waiting.values()
            first, *others = message.get("tool_calls") or [None]
            waiting = {
                call["id"] or str(at): {"role": "assistant", "content": "", "tool_calls": [call]}
                for at, call in enumerate(others)
            }
            if others:
                message["tool_calls"] = [first]
        elif (call_id := str(message.get("tool_call_id"))) in waiting:
            fitted.append(waiting.pop(call_id))
        elif waiting and fitted[-1]["role"] == "tool":  # Without ids, results follow calls' order.
            fitted.append(waiting.pop(next(iter(waiting))))
        fitted.append(message)
    return [*fitted, *waiting.values()]


def calls_into_content(messages: list[Message], tool_format: ToolFormat) -> None:
    """For a template that knows tools and results, but leaves calls to the assistant's text."""
    for message in messages:
        if functions := [call["function"] for call in message.pop("tool_calls", [])]:
            calls = ((each["name"], each["arguments"]) for each in functions)
            message["content"] += tool_format.write_calls(calls)


def calls_as_text(messages: list[Message], tool_format: ToolFormat) -> list[Message]:
    """For a template without tools: write calls as the assistant's text, and results as the user's.

    Results and the user's messages next to them become one message, because some templates insist
    that the roles alternate.
    """
    fitted: list[Message] = []
    for is_input, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if is_input and any(message["role"] == "tool" for message in run):
            fitted.append({"role": "user", "content": "\n".join(map(_input_text, run))})
            continue
        for message in run:
            functions = (call["function"] for call in message.pop("tool_calls", []))
            calls = (tool_format.write_call(each["name"], each["arguments"]) for each in functions)
            lines = filter(None, [message["content"], *calls])
            fitted.append(message | {"content": "\n".join(lines)})
    return fitted


def _input_text(message: Message) -> str:
    text: str = message["content"]
    return f"<tool_response>\n{text}\n</tool_response>" if message["role"] == "tool" else text


def thoughts_as_parts(messages: list[Message]) -> None:
    """Move thoughts into the content, where Mistral's templates look for them."""
    for message in messages:
        if thoughts := message.get("reasoning"):
            text = {"type": "text", "text": message["content"]}
            message["content"] = [{"type": "thinking", "thinking": thoughts}, text]


def preambles_as_thoughts(messages: list[Message]) -> None:
    """Move the text before a call (its *preamble*) into the thoughts."""
    for message in messages:
        if message.get("tool_calls") and message["content"]:
            joined = "\n".join(filter(None, [message.get("reasoning"), message["content"]]))
            message.update(dict.fromkeys(THOUGHT_FIELDS, joined), content="")
