"""vLLM's, SGLang's and llama.cpp's fields for structured output, beside OpenAI's `response_format`.

Each field gives one *constraint* on the answer: a JSON schema, a regex, a list of choices, or a
grammar. grammar/builder.py makes the constraint a rule of the request's grammar.
"""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark
from pydantic import BaseModel, Field

from kvrelay.common.errors import InvalidRequestError
from kvrelay.router.request.body.limits import MAX_GBNF_RULES, MAX_SCHEMA_BYTES, check_structure
from kvrelay.router.workers.job import PlainConstraint

Kind = Literal["json", "regex", "choice", "grammar"]
JsonOrText = dict[str, Any] | str
Choices = Annotated[list[str], Field(fail_fast=True)]

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# Closing delimiters are optional, or each unclosed opening one would start a scan to the end.
_GBNF_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*|[\w-]+')
_LARK_LITERAL_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\])*"?|//.*|/(?:\\.|[^/\\])+/?')


@dataclass(frozen=True)
class Constraint:
    """What the answer must be. Either `schema` or `lark` is set."""

    param: str  # The request's field that held the constraint.
    schema: dict[str, Any] | None = None
    lark: str = ""  # The right side of a rule, in llguidance's dialect of Lark.
    plain: PlainConstraint | None = None  # The same as `lark`, unless the client wrote Lark.


class StructuredOutputs(BaseModel):
    """vLLM's field for structured output. Set one of its fields."""

    json_: JsonOrText | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    # These options of vLLM's are not supported, so only the values that ask for nothing are valid.
    structural_tag: None = None
    whitespace_pattern: None = None
    disable_any_whitespace: Literal[False] | None = None
    disable_additional_properties: Literal[False] | None = None


class ConstraintFields(BaseModel):
    """The fields of a request that can hold a constraint. An empty value asks for nothing."""

    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonOrText | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    json_schema: JsonOrText | None = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None

    def constraint(self, has_response_format: bool) -> Constraint | None:
        """The request's constraint, if it has one. Raises if it has several, or a malformed one."""
        if not (given := self._given()):
            return None
        (param, kind, value), *others = given
        try:
            if others or has_response_format:
                other = others[0][0] if others else "response_format"
                raise ValueError(f"cannot go with {other}. Give one constraint.")
            return _read(param, kind, value)
        except (ValueError, InvalidRequestError) as error:
            raise InvalidRequestError(f"{param}: {error!s:.500}", param) from None

    @property
    def has_constraint(self) -> bool:
        return bool(self._given())

    def _given(self) -> list[tuple[str, Kind, Any]]:
        nested = self.structured_outputs or StructuredOutputs.model_construct()
        any_object = {"type": "object"} if nested.json_object else None
        fields: list[tuple[str, Kind, Any]] = [
            ("structured_outputs.json", "json", nested.json_),
            ("structured_outputs.json_object", "json", any_object),
            ("structured_outputs.regex", "regex", nested.regex),
            ("structured_outputs.choice", "choice", nested.choice),
            ("structured_outputs.grammar", "grammar", nested.grammar),
            ("guided_json", "json", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
            ("json_schema", "json", self.json_schema),
            ("regex", "regex", self.regex),
            ("ebnf", "grammar", self.ebnf),
            ("grammar", "grammar", self.grammar),
        ]
        # The empty schema, `{}`, is a constraint: it allows any JSON.
        return [(param, kind, value) for param, kind, value in fields if value or value == {}]


def _read(param: str, kind: Kind, value: Any) -> Constraint:
    data = value.encode() if isinstance(value, str) else msgspec.json.encode(value)
    if len(data) > MAX_SCHEMA_BYTES:
        raise ValueError(f"is over {MAX_SCHEMA_BYTES >> 10} KiB")
    if kind == "json":
        check_structure(data)
        try:
            return Constraint(param, schema=msgspec.json.decode(data, type=dict))
        except msgspec.DecodeError as error:
            raise ValueError(f"is not a JSON schema: {error}") from None
    if kind == "regex":  # `\d` and `\w` match only ASCII, as in vLLM and SGLang.
        lark = f"/{regex_to_lark(value, 'dw')}/"
        return Constraint(param, lark=lark, plain=PlainConstraint("regex", value))
    if kind == "choice":
        gbnf = "root ::= " + " | ".join(json.dumps(each, ensure_ascii=False) for each in value)
        lark = " | ".join(map(json.dumps, value))
        return Constraint(param, lark=lark, plain=PlainConstraint("gbnf", gbnf))
    plain = PlainConstraint("gbnf", value) if _GBNF_RULE.search(value) else None
    lark = _from_gbnf(value) if plain else value
    return Constraint(param, lark=f"%lark {{\n{lark}\n}}", plain=plain)


def _from_gbnf(text: str) -> str:
    """Convert llama.cpp's GBNF, which vLLM and SGLang call EBNF, to Lark."""
    if text.count("::=") > MAX_GBNF_RULES:
        raise ValueError(f"has over {MAX_GBNF_RULES} rules. Write it in Lark, which allows more.")
    # GBNF's first rule, `root`, becomes Lark's `start`, so another rule cannot keep that name.
    text = _GBNF_TOKEN.sub(lambda token: "start-rule" if token[0] == "start" else token[0], text)
    try:
        lark = gbnf_to_lark(text)
    except Exception as error:  # The converter has no narrower class.
        raise ValueError(f"is not a valid GBNF grammar: {error}") from None
    # llguidance's lexer is greedy, so in `WORD "s"` the terminal WORD would swallow the "s". Parts
    # of a single terminal do not have that problem, so make the whole grammar one terminal if it
    # has no recursion. The converter has then put every name in upper case, but for these two.
    if re.findall(r"\b[a-z_]\w*", _LARK_LITERAL_OR_COMMENT.sub("", lark)) == [
        "llguidance",
        "start",
    ]:
        return re.sub(r"(?m)^start:", "start: WHOLE__ANSWER\nWHOLE__ANSWER:", lark, count=1)
    return lark
