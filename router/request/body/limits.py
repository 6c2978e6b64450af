"""The limits on a request's size, which docs/requests.md lists, and a check of a JSON's shape."""

from dataclasses import dataclass

import numpy as np

from kvrelay.common.errors import InvalidRequestError

MAX_BODY_BYTES = 16 << 20
MAX_JSON_DEPTH = 64
# A JSON parser holds the GIL throughout, and its time depends on these counts more than on bytes.
MAX_JSON_VALUES = 1 << 20  # Also the limit on a batch's prompt tokens.
MAX_JSON_NODES = 1 << 17  # Objects, arrays and keys, which cost the most.
# Tokenizing takes about 90 bytes of memory for each byte of text. So a prompt may have this
# many bytes for each token of the context length. Prose has 4 to 8.
MAX_PROMPT_BYTES_PER_TOKEN = 12
MAX_PROMPT_BYTES_AT_LEAST = 1 << 20  # The limit on a prompt's bytes is never lower than this.
# Prompt tokens times `n`: each choice is sent to a worker with its own copy.
MAX_COPIED_TOKENS = 1 << 23
MAX_ECHO_CHARS = 1 << 22  # Echoed characters, times `n`.
MAX_ECHO_SCORED_TOKENS = 1 << 18  # Echoed tokens with logprobs, times `n`.
MAX_N = 128
MAX_CHOICES = 1024  # Prompts times `n`.
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 256
MAX_LOGIT_BIASES = 1024
MAX_COPIED_BIASES = MAX_N * MAX_LOGIT_BIASES  # Entries of `logit_bias` times the number of choices.
MAX_TOP_LOGPROBS = 20
# The logprobs that the router may buffer for one reply: enough for 131,072 tokens, each with its
# top 20.
MAX_HELD_LOGPROBS = 3 << 20
MAX_SCHEMA_BYTES = 64 << 10
MAX_GBNF_RULES = 512  # Converting GBNF to Lark takes time quadratic in the number of rules.
MAX_GRAMMAR_BYTES = 16 << 20  # The grammar's size times the number of choices.
MAX_TOOLS = 128
MAX_PRIORITY = 2**31 - 1  # The lowest `priority` is the negative of this.

_SLICE_BYTES = 1 << 17
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},:'))
# For each byte, how it changes the nesting depth.
_DEPTH_STEP = np.zeros(256, np.int8)
_DEPTH_STEP[list(b"[{")], _DEPTH_STEP[list(b"]}")] = 1, -1


def check_structure(data: bytes) -> "JsonSize":
    """Refuse JSON that is too deep or has too many parts, before parsing it. Return the counts."""
    size = JsonSize()
    # A small body with few brackets cannot exceed a limit, even with JSON inside its strings.
    if len(data) > _SLICE_BYTES or data.count(b"[") + data.count(b"{") > MAX_JSON_DEPTH:
        size.add(data)
    return size


class TooDeepError(InvalidRequestError):
    """JSON is nested more than `MAX_JSON_DEPTH` deep."""


@dataclass
class JsonSize:
    """Counts the parts of all the JSON in one request: its body, and any JSON inside strings."""

    values: int = 0
    nodes: int = 0

    def add(self, data: bytes) -> None:
        """Count the parts of `data` without parsing it, and raise once a limit is exceeded."""
        depth = quotes = 0
        escape = b""
        for start in range(0, len(data), _SLICE_BYTES):  # Other threads can run between slices.
            piece = escape + data[start : start + _SLICE_BYTES]
            # Blank out escaped backslashes and quotes. An escape may straddle two slices.
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            escape = b"\\" * piece.endswith(b"\\")
            marks = np.frombuffer(piece.translate(None, _NOT_PUNCTUATION), np.uint8)
            is_quote = marks == ord('"')
            marks = marks[(quotes + np.cumsum(is_quote)) % 2 == 0]  # Keep marks outside strings.
            steps = _DEPTH_STEP[marks]
            if depth + np.cumsum(steps).max(initial=0) > MAX_JSON_DEPTH:
                raise TooDeepError(f"the body is nested more than {MAX_JSON_DEPTH} deep")
            quotes += int(is_quote.sum())
            depth += int(steps.sum())
            self.values += int((marks == ord(",")).sum())
            self.nodes += int((steps > 0).sum() + (marks == ord(":")).sum())
            if self.values >= MAX_JSON_VALUES:
                raise _too_many(f"{MAX_JSON_VALUES} values")
            if self.nodes > MAX_JSON_NODES:
                raise _too_many(f"{MAX_JSON_NODES} objects, arrays and keys")


def _too_many(parts: str) -> InvalidRequestError:
    return InvalidRequestError(f"the body has over {parts}, with those in tool calls' arguments")
