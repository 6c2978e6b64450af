"""How large a request may be. docs/requests.md states each of these."""

import numpy as np

from kvrelay.common.errors import InvalidRequestError

MAX_BODY_BYTES = 16 << 20
MAX_JSON_DEPTH = 64
# A parser holds the GIL from start to end, and its time goes by these counts, not by bytes.
MAX_JSON_VALUES = 1 << 20
MAX_JSON_NODES = 1 << 17  # Objects, arrays and keys, which cost the most.
MAX_N = 128
MAX_CHOICES = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 256
MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 20
MAX_HELD_LOGPROBS = 1 << 23
MAX_SCHEMA_BYTES = 64 << 10
MAX_GRAMMAR_BYTES = 16 << 20
MAX_TOOLS = 128

_SLICE_BYTES = 1 << 17
_PLAIN = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_STEP = np.zeros(256, np.int8)
_DEPTH_STEP[list(b"[{")], _DEPTH_STEP[list(b"]}")] = 1, -1


def check_structure(data: bytes) -> None:
    """Refuses JSON that is too deep or has too many parts, without building any of it."""
    if len(data) <= _SLICE_BYTES and data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return
    depth = quotes = values = nodes = 0
    escape = b""
    for start in range(0, len(data), _SLICE_BYTES):  # Other threads can run between slices.
        piece = escape + data[start : start + _SLICE_BYTES]
        piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escape = b"\\" * piece.endswith(b"\\")
        marks = np.frombuffer(piece.translate(None, _PLAIN), np.uint8)
        is_quote = marks == ord('"')
        marks = marks[(quotes + np.cumsum(is_quote)) % 2 == 0]
        steps = _DEPTH_STEP[marks]
        if depth + np.cumsum(steps).max(initial=0) > MAX_JSON_DEPTH:
            raise InvalidRequestError(f"the body is nested more than {MAX_JSON_DEPTH} deep")
        quotes += int(is_quote.sum())
        depth += int(steps.sum())
        values += int((marks == ord(",")).sum())
        nodes += int((steps > 0).sum() + (marks == ord(":")).sum())
        if values >= MAX_JSON_VALUES:
            raise InvalidRequestError(f"the body has over {MAX_JSON_VALUES} values")
        if nodes > MAX_JSON_NODES:
            raise InvalidRequestError(
                f"the body has over {MAX_JSON_NODES} objects, arrays and keys"
            )
