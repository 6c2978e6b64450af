"""The description of a tool-call format."""

import hashlib
import re
import secrets
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """The text around a model's calls: `opener prefix CALL separator CALL ... suffix closer`.

    Each CALL is a JSON object with a name and arguments.
    """

    opener: str = ""  # Without an opener, a call is recognised only at the start of the answer.
    closer: str = ""
    prefix: str = ""
    suffix: str = ""
    separator: str | None = None  # None if the model makes one call at a time.
    arguments_key: str = "arguments"
    has_short_ids: bool = False  # The chat template takes only ids of nine letters and digits.

    def has_call(self, text: str, name: str, first_argument: str) -> bool:
        """Whether `text` has a call of the function `name` in this format."""
        start = rf"{re.escape(self.opener)}\s*{re.escape(self.prefix.strip())}\s*"
        call = rf'\{{\s*"name":\s*"{name}",\s*"{self.arguments_key}":\s*\{{\s*"{first_argument}"'
        return bool(re.search(start + call, text))

    def new_id(self) -> str:
        return self.fit_id(f"call_{secrets.token_hex(12)}")

    def fit_id(self, call_id: str) -> str:
        """Map a call's id to one that the chat template accepts. Equal ids stay equal."""
        if not self.has_short_ids or re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]
