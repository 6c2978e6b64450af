"""The ways in which models write a tool call."""

import hashlib
import re
import secrets
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `opener lead CALL joint CALL … trail closer`, each a JSON object."""

    opener: str = ""  # Without one, a call can only begin the answer.
    closer: str = ""
    lead: str = ""
    trail: str = ""
    joint: str | None = None  # None if the model makes one call at a time.
    arguments_key: str = "arguments"
    has_short_ids: bool = False  # Its template takes only nine letters and digits.

    def is_shown_in(self, text: str, name: str) -> bool:
        """Whether the text has a call of that function in this form."""
        start = rf"{re.escape(self.opener)}\s*{re.escape(self.lead.strip())}\s*"
        call = rf'\{{\s*"name":\s*"{name}",\s*"{self.arguments_key}":\s*\{{\s*"x"'
        return bool(re.search(start + call, text))

    def new_id(self) -> str:
        return self.fit_id(f"call_{secrets.token_hex(12)}")

    def fit_id(self, given: str) -> str:
        if not self.has_short_ids or re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]


HERMES = ToolFormat("<tool_call>", "</tool_call>", "\n", "\n", "\n</tool_call>\n<tool_call>\n")
MISTRAL = ToolFormat("[TOOL_CALLS]", lead="[", trail="]", joint=", ", has_short_ids=True)
LLAMA = ToolFormat(arguments_key="parameters")
FORMATS = (HERMES, MISTRAL, LLAMA)
