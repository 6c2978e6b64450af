"""Turns `response_format` and `tool_choice` into a grammar, in llguidance's dialect of Lark.

A grammar binds only the answer: a model that thinks may write any thoughts first. A tool format's
*opener* is the marker before its calls, such as `<tool_call>`. *Prose* is an answer's free text.
"""

import json
from dataclasses import dataclass, field, replace

from kvrelay.router.output.reasoning_formats.base import Phase, Reasoning
from kvrelay.router.output.tool_formats.base import ToolFormat
from kvrelay.router.request.body.bodies import ChatBody, GenerationBody, field_error
from kvrelay.router.request.body.chat_fields import AllowedToolsChoice, Function, NamedTool, Schema
from kvrelay.router.request.grammar.json_schemas import schema_rule
from kvrelay.router.request.grammar.lark_rules import LarkRules, regex_for
from kvrelay.router.request.grammar.schema_checks import SchemaRule
from kvrelay.router.request.grammar.tool_calls import CallRules
from kvrelay.router.request.prompt.tokenizer import Tokenizer
from kvrelay.router.workers.job import PlainConstraint


@dataclass(frozen=True)
class Grammar:
    """A request's grammar. The default stands for an output that is unconstrained."""

    text: str = ""
    # The JSON schemas in the text. They have not been compiled yet: `SchemaChecker` does that.
    schemas: list[SchemaRule] = field(default_factory=list)
    param: str = ""  # The request's field that asks for the grammar.
    plain: PlainConstraint | None = None  # Set if the grammar has no calls and no thoughts.


class GrammarBuilder:
    """Builds the grammar that a request's decode workers enforce, in one model's formats."""

    def __init__(self, tokenizer: Tokenizer, tool_format: ToolFormat) -> None:
        self._tokenizer = tokenizer
        self._format = tool_format

    def build(self, body: GenerationBody, reasoning: Reasoning | None) -> Grammar:
        answer = _answer_rule(body)
        functions = constrained_functions(body) if isinstance(body, ChatBody) else {}
        if not answer and not functions:
            return Grammar()
        if body.min_tokens:
            raise field_error("min_tokens", "cannot be kept to when a schema decides where to end")
        # Raises if llguidance cannot read this model's tokenizer, so that no grammar can work.
        param = answer.param.partition(".")[0] if answer else "tools"
        tokens = self._tokenizer.vocabulary.require(param)
        markers = self._format.markers + (reasoning.format.markers if reasoning else ())
        rules = LarkRules(self._tokenizer, tokens, markers)
        # The header comes before a text answer. Only gpt-oss has one: its `final` channel.
        has_header = reasoning and reasoning.first_phase is not Phase.ANSWER
        header = rules.literal(reasoning.format.answer_opener) if reasoning and has_header else ""
        start = f"{header} {rules.rule(answer.text)}" if answer else ""
        calls = CallRules(rules, self._format)
        if isinstance(body, ChatBody) and functions:
            just_one = body.parallel_tool_calls is False or isinstance(body.tool_choice, NamedTool)
            after_opener = calls.after_opener(functions, just_one=just_one)
            block = f"{rules.literal(self._format.opener)} {after_opener}"
            if self._format.before_opener and not reasoning:  # `_thoughts` allows blank lines.
                block = f"{rules.literal(self._format.before_opener)}? {block}"
            if body.must_call:
                start = block
            elif answer:
                start = f"{start} | {block}"
            elif header:
                start = f"{header} {rules.text_without(self._format.opener)} | {block}"
            else:
                start = self._prose_or_calls(rules, after_opener, reasoning)
        if reasoning:
            start = f"{self._thoughts(rules, reasoning)} ({start})"
        schemas = [answer, *calls.schemas] if answer else calls.schemas
        may_think = reasoning and reasoning.first_phase is not Phase.ANSWER
        plain = answer.plain if answer and not (functions or may_think) else None
        return Grammar(rules.grammar(start), schemas, param, plain)

    def _prose_or_calls(
        self, rules: LarkRules, after_opener: str, reasoning: Reasoning | None
    ) -> str:
        """The Lark for an answer that may say anything, but whose calls must be valid."""
        opener = self._format.opener
        # Prose must not begin like thoughts, or the greedy lexer would read the thoughts as prose.
        starts = [regex_for(reasoning.format.opener)] if reasoning else []
        if not opener:
            starts.append(r"\{")
        excluded = rf"\s*({'|'.join(starts)})" if starts else ""
        before_calls = rules.text_through(opener, excluded) if opener else ""
        return f"{rules.text_without(opener, excluded)} | {before_calls} {after_opener}"

    def _thoughts(self, rules: LarkRules, reasoning: Reasoning) -> str:
        """The Lark for all that may come before the answer.

        Thoughts may hold the tool format's special tokens, since a model may sketch a call there.
        """
        if reasoning.first_phase is Phase.ANSWER:
            return ""
        form, tokenizer = reasoning.format, self._tokenizer
        thoughts = rules.text_through(form.closer)
        call_tokens = {rules.special_ids.get(marker) for marker in self._format.markers}
        call_tokens -= {
            None,
            *map(tokenizer.added_token_id, form.markers),
            *tokenizer.eos_token_ids,
        }
        if call_tokens:
            special = " | ".join(f"<[{token}]>" for token in sorted(filter(None, call_tokens)))
            thoughts = f"({rules.text_without(form.closer)} ({special}))* {thoughts}"
        thoughts += f" {rules.literal(form.after_thoughts)}"
        if not (form.answer_opener or reasoning.answer_is_verbatim):
            thoughts += r" /\n{1,2}/?"
        if reasoning.first_phase is Phase.THOUGHTS:
            return thoughts
        return f"({rules.literal(form.opener)} {thoughts})?"


def constrains_answer(body: GenerationBody) -> bool:
    """Whether the request says what form the answer's text must have."""
    return body.has_constraint or bool(body.response_format and body.response_format.type != "text")


def constrained_functions(body: ChatBody) -> dict[int, Function]:
    """The functions that the grammar allows, by index in `tools`. Empty for no constraint."""
    functions = body.callable_functions
    needs_grammar = (
        body.must_call
        or constrains_answer(body)
        or isinstance(body.tool_choice, AllowedToolsChoice)
        or any(function.strict for function in functions.values())
    )
    return functions if needs_grammar else {}


def _answer_rule(body: GenerationBody) -> SchemaRule | None:
    response_format = body.response_format
    if constraint := body.constraint(bool(response_format and response_format.type != "text")):
        if constraint.schema is None:
            return SchemaRule(constraint.param, constraint.lark, plain=constraint.plain)
        return _json_answer(constraint.param, constraint.schema, is_strict=True)
    if not response_format or response_format.type == "text":
        return None
    if response_format.type == "json_schema" and (given := response_format.json_schema):
        param = "response_format.json_schema.schema"
        return _json_answer(param, given.schema_, is_strict=bool(given.strict))
    return _json_answer("response_format", {"type": "object"}, is_strict=True)


def _json_answer(param: str, schema: Schema, *, is_strict: bool) -> SchemaRule:
    rule = schema_rule(param, schema, is_strict=is_strict)
    return replace(rule, plain=PlainConstraint("json", json.dumps(schema), is_strict))
