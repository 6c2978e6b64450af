"""Reads a Mooncake trace: one JSON object a line, gzipped or not, in UTF-8 or UTF-16."""

import gzip
import json
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader, TextIOWrapper
from pathlib import Path

from pydantic import BaseModel, Field

from kvrelay.common.errors import ConfigError
from kvrelay.common.validation import WholeNumber, validate_object

BLOCK_TOKENS = 512
_MAX_TOKENS = 2**31
_MAX_LINE_LENGTH = 16 << 20


@dataclass(frozen=True)
class TraceRequest:
    """One request of a trace: when it arrives, its lengths, and the blocks of its prompt."""

    arrival_s: float  # Seconds after the trace's first request.
    input_tokens: int
    output_tokens: int
    # An id for each `BLOCK_TOKENS` tokens of the prompt. Two prompts that have the same id share
    # the prefix up to that block. Ids count from 0, in order of first use.
    blocks: list[int]


class _TraceRow(BaseModel):
    """One line of a trace file. Other keys of the line are ignored."""

    timestamp: float = Field(gt=-1e18, lt=1e18, description="a number of milliseconds")
    input_length: WholeNumber = Field(
        ge=1, le=_MAX_TOKENS, description=f"a whole number from 1 to {_MAX_TOKENS}"
    )
    output_length: WholeNumber = Field(
        ge=0, le=_MAX_TOKENS, description=f"a whole number from 0 to {_MAX_TOKENS}"
    )
    hash_ids: list[WholeNumber] = Field(
        min_length=1, title="hash id", description="a list with an id for each block"
    )


def read_trace(path: Path) -> list[TraceRequest]:
    """Return a trace's requests in order of arrival, whatever the order of the file's lines."""
    rows, line_number = [], 0
    try:
        for line_number, line in enumerate(_read_lines(path), 1):
            # Files that were joined have a byte order mark at the start of each part.
            if line := line.strip("\ufeff\x1a \t\r\n"):
                try:
                    rows.append(_parse_line(line))
                except ValueError as error:
                    raise ConfigError(f"{path}, line {line_number}: {error}") from None
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        where = f" after line {line_number}" if line_number else ""
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise ConfigError(f"cannot read {path}{where}: {cause}") from error
    if not rows:
        raise ConfigError(f"{path} holds no requests")
    rows.sort(key=_arrival_order)
    block_ids: dict[int, int] = {}
    return [
        TraceRequest(
            (row.timestamp - rows[0].timestamp) / 1000,
            row.input_length,
            row.output_length,
            [block_ids.setdefault(hash_id, len(block_ids)) for hash_id in row.hash_ids],
        )
        for row in rows
    ]


def _read_lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        data: BufferedReader | gzip.GzipFile = file
        if file.peek(2).startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=file)
        # Bytes that do not decode can only be in a field that we ignore, so replace them.
        text = TextIOWrapper(data, json.detect_encoding(data.peek(4)), errors="replace")
        yield from iter(lambda: text.readline(_MAX_LINE_LENGTH), "")


def _parse_line(line: str) -> _TraceRow:
    try:
        given = json.loads(line)
    except (json.JSONDecodeError, RecursionError) as error:
        cause = (
            f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        )
        raise ValueError(
            f"it is not JSON ({cause}). A trace has one object on each line."
        ) from None
    if not isinstance(given, dict):
        raise ValueError("it is not a JSON object. A trace has one on each line.")
    row = validate_object(_TraceRow, given)
    num_blocks = math.ceil(row.input_length / BLOCK_TOKENS)
    # Some tools give the short last block no id.
    if len(row.hash_ids) not in (row.input_length // BLOCK_TOKENS, num_blocks):
        raise ValueError(
            f"it has {len(row.hash_ids)} hash_ids, but {row.input_length} tokens make "
            f"{num_blocks} blocks of {BLOCK_TOKENS}"
        )
    return row


def _arrival_order(row: _TraceRow) -> tuple[object, ...]:
    """A sort key that does not depend on the order of the file's lines.

    A trace numbers its blocks as they first occur, so among requests with equal timestamps the
    last block's id tells which came first.
    """
    return row.timestamp, row.hash_ids[-1], row.hash_ids, row.input_length, row.output_length
