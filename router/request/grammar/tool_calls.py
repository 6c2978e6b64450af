"""The rules for a block of tool calls, in any tool format."""

import json
import re
from collections.abc import Mapping
from typing import Any

from kvrelay.router.output.parameter_types import ANNOTATIONS, is_written_unquoted
from kvrelay.router.output.tool_formats.base import ParameterSyntax, ToolFormat
from kvrelay.router.request.body.bodies import field_error
from kvrelay.router.request.body.chat_fields import Function, Schema
from kvrelay.router.request.body.limits import MAX_SCHEMA_BYTES
from kvrelay.router.request.grammar.json_schemas import schema_rule
from kvrelay.router.request.grammar.lark_rules import LarkRules
from kvrelay.router.request.grammar.schema_checks import SchemaRule

_DEFINITIONS = ("$defs", "definitions")
_PLAIN_KEYWORDS = {"type", "properties", "required", "$schema", *_DEFINITIONS, *ANNOTATIONS}
_MAX_LISTED_PARAMETERS = 64
_PLAIN_NAME = re.compile(r"[\w.$@-]+")
# In a schema's JSON: a reference to anything but the schema's definitions.
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


class CallRules:
    """Adds the rules for calls to one grammar, and collects the JSON schemas in those rules."""

    def __init__(self, rules: LarkRules, tool_format: ToolFormat) -> None:
        self.schemas: list[SchemaRule] = []
        self._rules = rules
        self._format = tool_format

    def after_opener(self, functions: Mapping[int, Function], *, just_one: bool) -> str:
        """The Lark for a block after its opener. `functions` is keyed by index in `tools`."""
        form, literal = self._format, self._rules.spelled_out
        call = self._rules.rule(" | ".join(self._call(*each) for each in functions.items()))
        more = "" if just_one or form.separator is None else f"({literal(form.separator)} {call})*"
        return f"{literal(form.prefix)} {call} {more} {literal(form.suffix + form.closer)}"

    def _call(self, index: int, function: Function) -> str:
        form, literal = self._format, self._rules.literal
        param, is_strict = f"tools.{index}.function.parameters", bool(function.strict)
        schema = _arguments_schema(function, param)
        if form.parameters and _can_list_parameters(schema):
            arguments = self._parameters(form.parameters, schema, param, is_strict)
        else:
            arguments = self._json(param, schema, is_strict)
        # Spell the head out by character if other text may begin like it, since the lexer is
        # greedy. Without an opener, a call may begin like an answer in JSON. With an empty
        # separator, a further call may begin like the closer.
        is_distinct = form.opener and form.separator != ""
        head = (literal if is_distinct else self._rules.spelled_out)(form.head % function.name)
        return f"{head} {arguments} {literal(form.tail)}"

    def _json(self, param: str, schema: Schema, is_strict: bool) -> str:
        self.schemas.append(rule := schema_rule(param, schema, is_strict=is_strict))
        return self._rules.rule(rule.text)

    def _parameters(
        self, syntax: ParameterSyntax, schema: Schema, param: str, is_strict: bool
    ) -> str:
        """The listed parameters in their order, of which the optional ones may be left out."""
        literal, properties = self._rules.literal, schema["properties"]
        # Build the rules from the last parameter to the first. `rest` matches one or more of the
        # parameters after the current one, and `is_rest_optional` says that none is required.
        rest, is_rest_optional = "", True
        for name in reversed(sorted(properties) if syntax.is_sorted else properties):
            own = properties[name]
            if is_written_unquoted(own):
                body = f"{literal(syntax.string_head % name)} {self._string(syntax, own)}"
            else:
                value = self._json(param, _standalone(own, schema), is_strict)
                is_any_boolean = own.get("type") == "boolean" and own.keys() - ANNOTATIONS == {
                    "type"
                }
                if syntax.has_python_booleans and is_any_boolean:
                    value = f'({value} | "True" | "False")'
                body = f"{literal(syntax.json_head % name)} {value} {literal(syntax.json_tail)}"
            is_optional = name not in schema.get("required", [])
            if rest:
                body += f" ({literal(syntax.separator)} {rest}){'?' * is_rest_optional}"
                body += f" | {rest}" * is_optional
            rest, is_rest_optional = self._rules.rule(body), is_rest_optional and is_optional
        options = [rest, literal(syntax.if_empty) * is_rest_optional]
        listed = f"({' | '.join(filter(None, options))}){'?' * is_rest_optional}" * any(options)
        return f"{literal(syntax.start)} {listed} {literal(syntax.end)}"

    def _string(self, syntax: ParameterSyntax, schema: Schema) -> str:
        """An unquoted string, and the format's text after it."""
        literal, tail = self._rules.literal, syntax.string_tail
        if "enum" in schema:
            return f"({' | '.join(literal(option + tail) for option in schema['enum'])})"
        end = tail.strip()
        return f"{self._rules.text_through(end)} {literal(tail.partition(end)[2])}"


def _arguments_schema(function: Function, param: str) -> Schema:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise field_error(param, "must be of type 'object'")
    if schema.keys() <= _PLAIN_KEYWORDS and _lists_its_required_properties(schema):
        # By default JSON Schema allows other properties, but a model must not invent any.
        schema["additionalProperties"] = False
    return schema


def _lists_its_required_properties(schema: Schema) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)):
        return False
    return all(isinstance(name, str) and name in listed for name in required)


def _can_list_parameters(schema: Schema) -> bool:
    """Whether a rule for each parameter enforces the schema. If not, the arguments are JSON."""
    if not (
        schema.keys() <= _PLAIN_KEYWORDS | {"additionalProperties"}
        and schema.get("additionalProperties") is False
        and _lists_its_required_properties(schema)
    ):
        return False
    properties, text = schema["properties"], json.dumps(schema)
    # Each parameter that has a reference gets its own copy of the definitions.
    num_copies = sum('"$ref"' in json.dumps(each) for each in properties.values())
    return (
        len(properties) <= _MAX_LISTED_PARAMETERS
        and all(_PLAIN_NAME.fullmatch(name) for name in properties)
        and all(isinstance(each, dict) for each in properties.values())
        and not _OTHER_REFERENCE.search(text)
        and num_copies * len(text) <= 2 * MAX_SCHEMA_BYTES
    )


def _standalone(own: dict[str, Any], arguments_schema: Schema) -> Schema:
    """A parameter's schema, with the definitions to which it may refer."""
    if '"$ref"' not in json.dumps(own):
        return own
    return own | {key: arguments_schema[key] for key in _DEFINITIONS if key in arguments_schema}
