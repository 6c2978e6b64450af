"""Checks that a server keeps to a job's grammar, since a server may silently leave it off.

vLLM with --reasoning-parser applies no grammar until it sees the end of the thoughts. llama-server
applies none that it cannot parse, and ignores many keywords of a JSON schema.
"""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher

from kvrelay.router.workers.http.expected_model import ExpectedModel
from kvrelay.router.workers.job import JobParams

# The limit on blanks in a row within JSON, which only llguidance applies.
_LIMIT_ON_BLANKS = re.compile(r'("whitespace_pattern": "\[[^]]*\])\{1,\d+\}')
# Each engine has its own blanks, escapes and order of properties, so llguidance's own grammar for a
# schema would refuse valid outputs.
_ANY_JSON = r"""
start: value
value: BLANKS? (object | array | STRING | NUMBER | "true" | "false" | "null") BLANKS?
object: "{" (BLANKS? | member ("," member)*) "}"
member: BLANKS? STRING BLANKS? ":" value
array: "[" (BLANKS? | value ("," value)*) "]"
STRING: /"([^"\\]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?/
BLANKS: /[ \t\r\n]+/
"""


class GrammarChecker:
    """Follows one server's output through the job's grammar. Call `accepts` in a thread."""

    def __init__(self, model: ExpectedModel, params: JobParams) -> None:
        self._model = model
        self._params = params
        plain = params.plain_constraint
        self._json = plain if plain and plain.kind == "json" else None
        self._token_ids: list[int] = []  # Without the end token.
        self._has_ended = False

    def accepts(self, token_ids: Sequence[int], *, is_last: bool) -> bool:
        """Whether the output may go on with these tokens and, if `is_last`, end after them."""
        matcher, tokenizer = self._matcher, self._model.get_byte_tokenizer()
        for token in token_ids:
            is_eos = token in self._model.eos_token_ids
            if not is_eos and token in self._params.stop_token_ids:
                return True  # The client's own stop token may end the output anywhere.
            if self._has_ended:
                return False
            if not is_eos and matcher.try_consume_tokens([token]):
                self._token_ids.append(token)
                continue
            if matcher.is_error():
                return True  # The grammar is over llguidance's limits, so nothing can be told.
            # A server may have more end tokens than the router knows.
            if not ((is_eos or tokenizer.is_special_token(token)) and self._is_whole()):
                return False
            self._has_ended = True
        return not is_last or self._has_ended or matcher.is_error() or self._is_whole()

    @functools.cached_property
    def _matcher(self) -> LLMatcher:
        grammar = _ANY_JSON if self._json else _LIMIT_ON_BLANKS.sub(r"\1+", self._params.grammar)
        return LLMatcher(self._model.get_byte_tokenizer(), grammar, log_level=0)

    def _is_whole(self) -> bool:
        if not self._matcher.is_accepting():
            return False
        if not (self._json and self._json.is_strict):
            return True
        output = self._model.get_byte_tokenizer().decode_bytes(self._token_ids)
        return not _breaks_schema(output, self._json.text)


def _breaks_schema(output: bytes, schema_text: str) -> bool:
    """Whether llguidance finds that no value both equals the JSON `output` and fits the schema."""
    try:
        # With an id of its own, the schema stays the root for its references.
        schema = {
            **json.loads(schema_text, object_hook=_without_fractional_multiple),
            "$id": "urn:s",
        }
        both = {"$defs": {"s": schema}, "$ref": "urn:s", "const": json.loads(output, strict=False)}
        grammar = f"start: %json {json.dumps(both)}"
    except (ValueError, RecursionError):  # The output is over the limits of Python's parser.
        return False
    return "Unsatisfiable schema" in LLMatcher.validate_grammar(grammar).partition("\n")[0]


def _without_fractional_multiple(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance divides floats, and so finds that 0.3 is no multiple of 0.1."""
    if isinstance(step := schema.get("multipleOf"), float) and not step.is_integer():
        del schema["multipleOf"]
    return schema
