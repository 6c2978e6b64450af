"""Turns a JSON schema into a rule of a grammar."""

import json
import re
from collections.abc import Callable
from typing import Any

from kvrelay.router.request.body.chat_fields import Schema
from kvrelay.router.request.grammar.schema_checks import SchemaRule

# The most whitespace characters in a row, outside JSON strings. Without a limit, a small model may
# write whitespace until it runs out of tokens.
MAX_BLANKS = 16
# Look-around, word boundaries and back-references, which llguidance's regexes lack.
_UNSUPPORTED_REGEX = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")
_KEYWORDS_WITH_DATA = ("const", "enum", "default", "examples")
_KEYWORDS_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def schema_rule(param: str, schema: Schema, *, is_strict: bool) -> SchemaRule:
    """`param` is the request's field. Unless `is_strict`, what cannot be enforced is ignored.

    llguidance itself can ignore unknown keywords, but fails on a regex that it cannot compile. So
    regexes with known unsupported syntax are dropped here. In case another regex fails to compile,
    the rule has a fallback with no regex at all.
    """
    if is_strict:
        return SchemaRule(param, _lark(schema, is_lenient=False))
    text = _lark(_without_regexes(schema, _UNSUPPORTED_REGEX.search), is_lenient=True)
    fallback = _lark(_without_regexes(schema, lambda _: True), is_lenient=True)
    return SchemaRule(param, text, fallback="" if fallback == text else fallback)


def _lark(schema: Schema, *, is_lenient: bool) -> str:
    options = {
        "whitespace_pattern": rf"[\x20\x0A\x0D\x09]{{1,{MAX_BLANKS}}}",
        "lenient": is_lenient,
        "coerce_one_of": is_lenient,
    }
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def _without_regexes(schema: Any, is_dropped: Callable[[str], object]) -> Any:
    if isinstance(schema, list):
        return [_without_regexes(each, is_dropped) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _KEYWORDS_WITH_NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: _without_regexes(sub, is_dropped) for name, sub in value.items()}
        elif keyword in _KEYWORDS_WITH_DATA:
            kept[keyword] = value
        elif not (keyword == "pattern" and isinstance(value, str) and is_dropped(value)):
            kept[keyword] = _without_regexes(value, is_dropped)
    by_pattern = kept.get("patternProperties")
    if isinstance(by_pattern, dict) and any(map(is_dropped, by_pattern)):
        # The properties that the regexes allowed now count as additional ones.
        del kept["patternProperties"]
        kept["additionalProperties"] = True
    return kept
