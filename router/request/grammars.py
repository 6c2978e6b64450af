"""Turns `response_format` and `tool_choice` into a grammar, in llguidance's dialect of Lark.

A tool format's *opener* and *closer* are the markers around its calls, such as `<tool_call>` and
`</tool_call>`. *Prose* is any output that is not a call.
"""

import json
import re

from llguidance import LLMatcher

from kvrelay.router.output.tool_formats.base import ToolFormat
from kvrelay.router.request.bodies import ChatBody, GenerationBody, field_error
from kvrelay.router.request.chat_fields import Function, NamedTool, ResponseFormat, Schema
from kvrelay.router.request.schema_checks import SchemaRule
from kvrelay.router.request.tokenizer import Tokenizer

# The most whitespace characters in a row, outside JSON strings. Without a limit, a small model may
# write whitespace until it runs out of tokens.
MAX_BLANKS = 16
_ANY_TEXT = "(?s:.*)"
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class GrammarBuilder:
    """Builds the grammar that a request's decode workers enforce, in one model's tool format."""

    def __init__(self, tokenizer: Tokenizer, tool_format: ToolFormat) -> None:
        self._tokenizer = tokenizer
        self._format = tool_format

    def build(self, body: GenerationBody) -> tuple[str, list[SchemaRule]]:
        """Return the grammar, or "" if the output is unconstrained, and the JSON schemas in it.

        The schemas have not been compiled yet: that is for `SchemaChecker`.
        """
        answer = _answer_rule(body.response_format)
        rules = [f"answer: {answer.text}"] if answer else []
        schemas, start = [answer] if answer else [], "answer"
        if isinstance(body, ChatBody) and (functions := _constrained_functions(body, bool(answer))):
            arguments = {each.name: _arguments_rule(each, at) for at, each in functions.items()}
            schemas += arguments.values()
            just_one = body.parallel_tool_calls is False or isinstance(body.tool_choice, NamedTool)
            rules += self._call_rules(arguments, just_one)
            start = f"{self._literal(self._format.opener)} calls"
            if not body.must_call:
                start = f"{start} | answer" if answer else self._prose_or_calls(rules)
        if not schemas:
            return "", []
        if body.min_tokens:
            raise field_error("min_tokens", "cannot be kept to when a schema decides where to end")
        # Raises if llguidance cannot read this model's tokenizer, so that no grammar can work.
        self._tokenizer.vocabulary.require(schemas[0].param.partition(".")[0])
        return LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *rules])), schemas

    def _call_rules(self, arguments: dict[str, SchemaRule], just_one: bool) -> list[str]:
        """The rules that define `calls`, which is all that follows the format's opener."""
        form, literal = self._format, self._literal
        more = "" if just_one or form.separator is None else f"({literal(form.separator)} call)*"
        heads = [_json_literals(f'{{"name": "{n}", "{form.arguments_key}": ') for n in arguments]
        return [
            f"calls: {literal(form.prefix)} call {more} {literal(form.suffix + form.closer)}",
            "call: " + " | ".join(f'{head} args_{i} "}}"' for i, head in enumerate(heads)),
            *(f"args_{i}: {schema.text}" for i, schema in enumerate(arguments.values())),
        ]

    def _prose_or_calls(self, rules: list[str]) -> str:
        """The start rule for a model that may say anything, but whose calls must be valid.

        The rules that the start rule refers to are appended to `rules`.
        """
        opener = self._format.opener
        call_start = _ANY_TEXT + re.escape(opener) if opener else r"\s*\{"
        rules.append(f"PROSE: /(?s:.+)/ & ~/{call_start}{_ANY_TEXT}/")
        if not opener:
            return "PROSE? | calls"
        if self._tokenizer.added_token_id(opener) is None:
            rules.append(f"opened[lazy]: /{_ANY_TEXT}/ {json.dumps(opener)}")
            return "PROSE? | opened calls"
        # A regex matches no special token, so a reasoning model's markers are allowed by id.
        think_ids = [self._tokenizer.added_token_id(mark) for mark in ("<think>", "</think>")]
        reasoning = "".join(f"(<[{token}]> PROSE?)? " for token in think_ids if token is not None)
        return f"PROSE? {reasoning}({self._literal(opener)} calls)?"

    def _literal(self, text: str) -> str:
        """Lark for `text`. A marker with a token of its own must be that token, as in training."""
        markers = [re.escape(mark) for mark in (self._format.opener, self._format.closer) if mark]
        parts = re.split(f"({'|'.join(markers)})", text) if markers else [text]
        tokens = [(part, self._tokenizer.added_token_id(part)) for part in parts if part]
        return " ".join(
            json.dumps(part) if token is None else f"<[{token}]>" for part, token in tokens
        )


def _json_literals(text: str) -> str:
    """Lark for a piece of JSON, with one literal for each string and each other character.

    llguidance's lexer is greedy, so one long literal would rule out a JSON answer that begins
    like a call.
    """
    return " ".join(map(json.dumps, re.findall(r'"[^"]*"|.', text)))


def _schema_rule(param: str, schema: Schema, *, is_lenient: bool = False) -> SchemaRule:
    """Make a grammar rule of a schema. With `is_lenient`, unenforceable keywords are ignored."""
    options = {
        "whitespace_pattern": rf"[\x20\x0A\x0D\x09]{{1,{MAX_BLANKS}}}",
        "lenient": is_lenient,
        "coerce_one_of": is_lenient,
    }
    return SchemaRule(param, f"%json {json.dumps({**schema, 'x-guidance': options})}")


def _answer_rule(response_format: ResponseFormat | None) -> SchemaRule | None:
    if not response_format or response_format.type == "text":
        return None
    if response_format.type == "json_schema" and (given := response_format.json_schema):
        param = "response_format.json_schema.schema"
        return _schema_rule(param, given.schema_, is_lenient=given.strict is False)
    return _schema_rule("response_format", {"type": "object"})


def _constrained_functions(body: ChatBody, has_response_format: bool) -> dict[int, Function]:
    """The functions that the grammar allows, by index in `tools`. Empty for no constraint."""
    functions = dict(enumerate(tool.function for tool in body.offered_tools))
    if isinstance(named := body.tool_choice, NamedTool):
        return {at: each for at, each in functions.items() if each.name == named.function.name}
    is_strict = any(each.strict for each in functions.values())
    return functions if body.must_call or has_response_format or is_strict else {}


def _arguments_rule(function: Function, index: int) -> SchemaRule:
    param = f"tools.{index}.function.parameters"
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise field_error(param, "must be of type 'object'")
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(required, list)
    if is_plain and isinstance(listed, dict) and all(str(name) in listed for name in required):
        # By default JSON Schema allows other properties, but a function takes no invented ones.
        schema["additionalProperties"] = False
    return _schema_rule(param, schema, is_lenient=not function.strict)
