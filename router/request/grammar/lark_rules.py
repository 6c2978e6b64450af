"""Writes rules in llguidance's dialect of Lark, for text in which some markers are special tokens.

llguidance matches a special token only by its id, and never with a string or a regex.
"""

import json
import re
from collections.abc import Iterable

from llguidance import LLTokenizer

from kvrelay.router.request.prompt.tokenizer import Tokenizer

ANY_TEXT = "(?s:.*)"


def regex_for(text: str) -> str:
    """A regex that matches exactly `text`, for use between Lark's slashes."""
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


class LarkRules:
    """The rules of one grammar. Methods return a Lark expression and define its rules."""

    def __init__(self, tokenizer: Tokenizer, tokens: LLTokenizer, markers: Iterable[str]) -> None:
        """`markers` are the texts that must be written as a special token, if the model has one."""
        ids = {marker: tokenizer.added_token_id(marker) for marker in markers}
        self.special_ids = {
            marker: token
            for marker, token in ids.items()
            if token is not None and tokens.is_special_token(token)
        }
        self._special = re.compile(f"({'|'.join(map(re.escape, self.special_ids)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}  # By each rule's attributes and body.

    def grammar(self, start: str) -> str:
        rules = (f"{name}{attributes}: {body}" for (attributes, body), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str, attributes: str = "") -> str:
        return self._names.setdefault((attributes, body), f"rule_{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(("", body), f"TEXT_{len(self._names)}")

    def literal(self, text: str) -> str:
        """Exactly `text`, with each special token in it written as `<[id]>`."""
        return " ".join(
            f"<[{self.special_ids[part]}]>" if part in self.special_ids else json.dumps(part)
            for part in self._special.split(text)
            if part
        )

    def spelled_out(self, text: str) -> str:
        """Like `literal`, with one lexeme for each character.

        llguidance's lexer is greedy and never goes back. So a long literal rules out any other text
        that begins like the literal but is made of several lexemes.
        """
        parts = self._special.split(text)
        pieces = ([part] if part in self.special_ids else part for part in parts)
        return " ".join(self.literal(piece) for each in pieces for piece in each)

    def text_without(self, excluded: str, start_excluded: str = "") -> str:
        """Any text, or none, that lacks `excluded`.

        The text's start must not match the regex `start_excluded`.
        """
        return self._text("(?s:.+)", excluded, start_excluded) + "?"

    def text_through(self, end: str, start_excluded: str = "") -> str:
        """Like `text_without(end)`, and then `end`."""
        before, *rest = self._special.split(end, maxsplit=1)
        if not rest:
            return self.rule(self._text(ANY_TEXT + regex_for(end), "", start_excluded), "[lazy]")
        if not before:
            return f"{self.text_without(end, start_excluded)} {self.literal(end)}"
        # The lexer is greedy, so the text itself must end with what comes before the special token.
        text = self._text(ANY_TEXT + regex_for(before), end, start_excluded)
        return f"{text} {self.literal(''.join(rest))}"

    def _text(self, regex: str, excluded: str, start_excluded: str) -> str:
        body = f"/{regex}/"
        if excluded:
            body += f" & ~/{ANY_TEXT}{regex_for(excluded)}{ANY_TEXT}/"
        if start_excluded:
            body += f" & ~/({start_excluded}){ANY_TEXT}/"
        return self.terminal(body)
