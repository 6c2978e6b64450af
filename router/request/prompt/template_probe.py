"""Finds a model's formats of tool calls and thoughts, by rendering sample conversations."""

from dataclasses import dataclass
from typing import Any

from kvrelay.common.errors import InvalidRequestError
from kvrelay.router.output.call_writer import to_json
from kvrelay.router.output.reasoning_formats import REASONING_FORMATS
from kvrelay.router.output.reasoning_formats.base import ReasoningFormat
from kvrelay.router.output.reasoning_formats.gpt_oss import GPT_OSS_CHANNELS
from kvrelay.router.output.reasoning_formats.tags import THINK
from kvrelay.router.output.tool_formats import TOOL_FORMATS
from kvrelay.router.output.tool_formats.base import ToolFormat
from kvrelay.router.output.tool_formats.hermes import HERMES
from kvrelay.router.request.body.chat_fields import THOUGHT_FIELDS
from kvrelay.router.request.prompt.tokenizer import Tokenizer

_USER = {"role": "user", "content": "x"}
_THOUGHT, _PREAMBLE, _RESULT = "probe_thought", "probe_preamble", "probe_result"
_ARGUMENT = 7310598  # An arbitrary value to look for in the rendered sample call.


@dataclass(frozen=True)
class TemplateTraits:
    """What the router knows about one model's chat template and output."""

    tool_format: ToolFormat
    writes_calls: bool  # The template writes earlier calls in `tool_format`.
    lists_tools: bool  # The template knows `tool_format`, and describes the offered tools.
    takes_arguments_as_text: bool  # The template refuses a call's arguments as an object.
    # The template cannot write a message's text before its calls. gpt-oss's refuses such text next
    # to thoughts. Gemma 4's writes it after the results, and then ends the model's turn.
    takes_preamble_as_thoughts: bool
    has_system_role: bool
    takes_later_system_messages: bool  # The template writes every system message.
    reasoning_format: ReasoningFormat | None
    # False if nothing shows that the model thinks. A grammar then leaves no room for thoughts.
    is_known_to_think: bool
    takes_thoughts_as_part: bool  # Earlier thoughts go in a part of the content, not in a field.


def probe_template(
    tokenizer: Tokenizer, tool_call_parser: str = "auto", reasoning_parser: str = "auto"
) -> TemplateTraits:
    """Detect the template's traits. --tool-call-parser and --reasoning-parser override formats."""
    arguments = {"x": _ARGUMENT}
    with_object = _render_call(tokenizer, arguments)
    with_call = with_object or _render_call(tokenizer, to_json(arguments))
    tool_format = TOOL_FORMATS.get(tool_call_parser)
    squeezed = "".join(with_call.split())
    if not tool_format:
        tool_format = next((each for each in TOOL_FORMATS.values() if each.probe in squeezed), None)
    reasoning_format = REASONING_FORMATS.get(reasoning_parser)
    if reasoning_parser == "auto":
        reasoning_format = _detect_reasoning_format(tokenizer, with_call)
    system = {"role": "system", "content": "probe_system"}
    as_part = {"role": "assistant", "content": [{"type": "thinking", "thinking": _THOUGHT}]}
    wrapped = reasoning_format.opener + _THOUGHT if reasoning_format else None
    writes_calls = bool(tool_format) and str(_ARGUMENT) in with_call
    knows_format = writes_calls or (tool_format is not None and tool_format.probe in squeezed)
    before_result = _render_call(tokenizer, arguments, _PREAMBLE).partition(_RESULT)[0]
    writes_both = _THOUGHT in before_result and _PREAMBLE in before_result
    two_turns = [system, _USER, {"role": "assistant", "content": "x"}, system, _USER]
    return TemplateTraits(
        tool_format=tool_format or HERMES,
        writes_calls=writes_calls,
        lists_tools=knows_format and "probe_tool" in with_call,
        takes_arguments_as_text=not with_object,
        takes_preamble_as_thoughts=reasoning_format is GPT_OSS_CHANNELS
        or (_THOUGHT in with_object and not writes_both),
        has_system_role=system["content"] in _render(tokenizer, [system, _USER]),
        takes_later_system_messages=_render(tokenizer, two_turns).count(system["content"]) == 2,
        # A fine-tuned model may think in `<think>` tags that its files do not mention.
        reasoning_format=None if reasoning_parser == "none" else reasoning_format or THINK,
        is_known_to_think=bool(reasoning_format),
        takes_thoughts_as_part=wrapped is not None
        and _THOUGHT not in with_call
        and wrapped in _render(tokenizer, [_USER, as_part, _USER]),
    )


def _detect_reasoning_format(tokenizer: Tokenizer, with_call: str) -> ReasoningFormat | None:
    """The format whose markers the template writes, or else whose markers are added tokens."""
    samples = with_call + "".join(
        _render(tokenizer, [_USER], {"enable_thinking": on, "thinking": on}) for on in (True, False)
    )
    formats = REASONING_FORMATS.values()
    for each in formats:
        if each.opener in samples or (not each.answer_opener and each.closer in samples):
            return each
    for each in formats:
        markers = [marker for marker in each.markers if marker in each.opener + each.closer]
        if None not in map(tokenizer.added_token_id, markers):
            return each
    return None


def _render_call(tokenizer: Tokenizer, arguments: dict[str, Any] | str, preamble: str = "") -> str:
    """A conversation with a tool, a thought, a call and its result."""
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": ""}}}
    function = {"name": "probe", "description": "probe_tool", "parameters": parameters}
    called = {"name": "probe", "arguments": arguments}
    call = {"id": "a" * 9, "type": "function", "function": called}
    thoughts = dict.fromkeys(THOUGHT_FIELDS, _THOUGHT)
    messages: list[dict[str, Any]] = [
        _USER,
        {"role": "assistant", "content": preamble, "tool_calls": [call], **thoughts},
        {"role": "tool", "content": _RESULT, "tool_call_id": call["id"]},
    ]
    return _render(tokenizer, messages, tools=[{"type": "function", "function": function}])


def _render(
    tokenizer: Tokenizer,
    messages: list[dict[str, Any]],
    variables: dict[str, Any] | None = None,
    tools: list[dict[str, Any]] | None = None,
) -> str:
    """The template's text for a sample conversation, or "" if the template refuses it."""
    try:
        return tokenizer.render_chat(messages, variables, tools=tools)
    except InvalidRequestError:
        return ""
