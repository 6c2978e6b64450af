"""`response_format` and `tool_choice` as a grammar, in llguidance's dialect of Lark."""

import json
import re

from llguidance import LLMatcher

from kvrelay.router.output.tool_formats.base import ToolFormat
from kvrelay.router.request.bodies import ChatBody, GenerationBody, field_error
from kvrelay.router.request.chat_fields import Function, NamedTool, ResponseFormat, Schema
from kvrelay.router.request.schema_checks import SchemaRule
from kvrelay.router.request.tokenizer import Tokenizer

MAX_BLANKS = 16  # In a row, outside strings. Small models would otherwise pad until the limit.
_ANY = "(?s:.*)"
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def _rule(param: str, schema: Schema, *, is_lenient: bool = False) -> SchemaRule:
    """If it `is_lenient`, keywords that cannot be enforced are passed over."""
    options = {
        "whitespace_pattern": rf"[\x20\x0A\x0D\x09]{{1,{MAX_BLANKS}}}",
        "lenient": is_lenient,
        "coerce_one_of": is_lenient,
    }
    return SchemaRule(param, f"%json {json.dumps({**schema, 'x-guidance': options})}")


class GrammarBuilder:
    def __init__(self, tokenizer: Tokenizer, tool_format: ToolFormat) -> None:
        self._tokenizer = tokenizer
        self._form = tool_format

    def make(self, body: GenerationBody) -> tuple[str, list[SchemaRule]]:
        """The grammar, empty if the output is free, and its schemas, which are still unchecked."""
        answer = _answer(body.response_format)
        rules = [f"answer: {answer.text}"] if answer else []
        schemas, start = [answer] if answer else [], "answer"
        if isinstance(body, ChatBody) and (functions := _bound_functions(body, bool(answer))):
            arguments = {each.name: _arguments(each, at) for at, each in functions.items()}
            schemas += arguments.values()
            one = body.parallel_tool_calls is False or isinstance(body.tool_choice, NamedTool)
            rules += self._call_rules(arguments, one)
            start = f"{self._text(self._form.opener)} calls"
            if not body.must_call:
                start = f"{start} | answer" if answer else self._prose_or_calls(rules)
        if not schemas:
            return "", []
        if body.min_tokens:
            raise field_error("min_tokens", "cannot be kept to when a schema decides where to end")
        self._tokenizer.vocabulary.require(schemas[0].param.partition(".")[0])
        return LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *rules])), schemas

    def _call_rules(self, arguments: dict[str, SchemaRule], just_one: bool) -> list[str]:
        """`calls` is all that follows the opener."""
        form, text = self._form, self._text
        more = "" if just_one or form.joint is None else f"({text(form.joint)} call)*"
        heads = [_in_json_tokens(f'{{"name": "{n}", "{form.arguments_key}": ') for n in arguments]
        return [
            f"calls: {text(form.lead)} call {more} {text(form.trail + form.closer)}",
            "call: " + " | ".join(f'{head} args_{i} "}}"' for i, head in enumerate(heads)),
            *(f"args_{i}: {schema.text}" for i, schema in enumerate(arguments.values())),
        ]

    def _prose_or_calls(self, rules: list[str]) -> str:
        """The start rule for a model that may say anything, but whose calls must be valid."""
        opener = self._form.opener
        banned = _ANY + re.escape(opener) + _ANY if opener else rf"\s*\{{{_ANY}"
        rules.append(f"PROSE: /(?s:.+)/ & ~/{banned}/")
        if not opener:
            return "PROSE? | calls"
        if self._tokenizer.added_token_id(opener) is None:
            rules.append(f"opened[lazy]: /{_ANY}/ {json.dumps(opener)}")
            return "PROSE? | opened calls"
        marks = [self._tokenizer.added_token_id(mark) for mark in ("<think>", "</think>")]
        thoughts = "".join(f"(<[{mark}]> PROSE?)? " for mark in marks if mark is not None)
        return f"PROSE? {thoughts}({self._text(opener)} calls)?"

    def _text(self, text: str) -> str:
        """A marker that has a token of its own is matched as that token, as the model learned."""
        markers = [re.escape(marker) for marker in (self._form.opener, self._form.closer) if marker]
        parts = re.split(f"({'|'.join(markers)})", text) if markers else [text]
        tokens = [(part, self._tokenizer.added_token_id(part)) for part in parts if part]
        return " ".join(json.dumps(part) if at is None else f"<[{at}]>" for part, at in tokens)


def _in_json_tokens(text: str) -> str:
    """The lexer is greedy: one long literal would shut out a JSON answer that begins alike."""
    return " ".join(map(json.dumps, re.findall(r'"[^"]*"|.', text)))


def _answer(wanted: ResponseFormat | None) -> SchemaRule | None:
    if not wanted or wanted.type == "text":
        return None
    if wanted.type == "json_schema" and (given := wanted.json_schema):
        param = "response_format.json_schema.schema"
        return _rule(param, given.schema_, is_lenient=given.strict is False)
    return _rule("response_format", {"type": "object"})


def _bound_functions(body: ChatBody, has_format: bool) -> dict[int, Function]:
    """Those that the grammar must allow, by their place in `tools`. None if calls are free."""
    functions = dict(enumerate(tool.function for tool in body.offered_tools))
    if isinstance(named := body.tool_choice, NamedTool):
        return {at: each for at, each in functions.items() if each.name == named.function.name}
    is_bound = body.must_call or has_format or any(each.strict for each in functions.values())
    return functions if is_bound else {}


def _arguments(function: Function, index: int) -> SchemaRule:
    param = f"tools.{index}.function.parameters"
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise field_error(param, "must be of type 'object'")
    listed, needed = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(needed, list)
    if is_plain and isinstance(listed, dict) and all(str(name) in listed for name in needed):
        # JSON Schema would let the model invent arguments, which no function takes.
        schema["additionalProperties"] = False
    return _rule(param, schema, is_lenient=not function.strict)
