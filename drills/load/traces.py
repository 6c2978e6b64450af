"""Reads a trace of requests: Mooncake's or Qwen-Bailian's JSON lines, or Azure's CSV.

The format is told from the file's content. A file may be gzipped, and in UTF-8 or UTF-16.
"""

import csv
import gzip
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from io import BufferedReader, TextIOWrapper
from itertools import count
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field

from kvrelay.common.errors import ConfigError
from kvrelay.common.validation import WholeNumber, validate_object

BLOCK_TOKENS = 512
_BAILIAN_BLOCK_TOKENS = 16
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_MAX_TOKENS = 2**31
_MAX_CSV_TOKENS = 2**24
_MAX_REQUESTS, _MAX_BLOCKS = 2_000_000, 50_000_000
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


class _Row(NamedTuple):
    """One request of a file of any format."""

    time_ms: float
    input_tokens: int
    output_tokens: int
    block_keys: list[int]  # One for each block, or none if the prompt shares no prefix.


class _JsonLine(BaseModel):
    """One line of a Mooncake trace. Other keys of the line are ignored."""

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


class _BailianLine(_JsonLine):
    timestamp: float = Field(gt=-1e15, lt=1e15, description="a number of seconds")


def read_trace(path: Path) -> list[TraceRequest]:
    """Return a trace's requests in order of arrival, whatever the order of the file's lines."""
    rows: list[_Row] = []
    parse: Callable[[str], _Row | None] | None = None
    line_number = num_tokens = 0
    try:
        for line_number, line in enumerate(_read_lines(path), 1):
            # Files that were joined have a byte order mark at the start of each part.
            if not (line := line.strip("\ufeff\x1a \t\r\n")):
                continue
            try:
                parse = parse or _parser_for(line)
                if row := parse(line):
                    rows.append(row)
                    num_tokens += row.input_tokens
            except (ValueError, csv.Error) as error:
                raise ConfigError(f"{path}, line {line_number}: {error}") from None
            if len(rows) > _MAX_REQUESTS or num_tokens > _MAX_BLOCKS * BLOCK_TOKENS:
                raise ConfigError(
                    f"{path} has more than {_MAX_REQUESTS:,} requests or {_MAX_BLOCKS:,} blocks. "
                    f"Use its first {line_number - 1} lines, or fewer."
                )
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        where = f" after line {line_number}" if line_number else ""
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise ConfigError(f"cannot read {path}{where}: {cause}") from error
    if not rows:
        raise ConfigError(f"{path} holds no requests")
    rows.sort(key=_arrival_order)
    return list(_number_blocks(rows))


def _number_blocks(rows: list[_Row]) -> Iterator[TraceRequest]:
    """Give equal ids to two blocks only if all the blocks before them are equal too."""
    ids: dict[tuple[int, int], int] = {}  # By the id of the block before, and the block's own key.
    new_ids = count()
    for row in rows:
        blocks, block = [], -1
        for key in row.block_keys:
            if (block, key) not in ids:
                ids[block, key] = next(new_ids)
            blocks.append(block := ids[block, key])
        blocks = blocks or [next(new_ids) for _ in range(0, row.input_tokens, BLOCK_TOKENS)]
        arrival_s = (row.time_ms - rows[0].time_ms) / 1000
        yield TraceRequest(arrival_s, row.input_tokens, row.output_tokens, blocks)


def _read_lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        data: BufferedReader | gzip.GzipFile = file
        if file.peek(2).startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=file)
        # Bytes that do not decode can only be in a field that we ignore, so replace them.
        text = TextIOWrapper(data, json.detect_encoding(data.peek(4)), errors="replace")
        yield from iter(lambda: text.readline(_MAX_LINE_LENGTH), "")


def _parser_for(first_line: str) -> Callable[[str], _Row | None]:
    if first_line.startswith(("{", "[")):
        return _parse_json_line
    for delimiter in ",;\t":
        names = [name.strip().lower() for name in _split(first_line, delimiter)]
        if all(column.lower() in names for column in _AZURE_COLUMNS):
            indices = [names.index(column.lower()) for column in _AZURE_COLUMNS]
            return partial(_parse_csv_line, delimiter, indices)
    raise ValueError(f"it is neither a JSON object nor the CSV header {','.join(_AZURE_COLUMNS)}")


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _parse_csv_line(delimiter: str, indices: list[int], line: str) -> _Row | None:
    """None for a header, or for the empty row that a spreadsheet may leave."""
    cells = [cell.strip() for cell in _split(line, delimiter)]
    if not any(cells):
        return None
    if len(cells) <= max(indices):
        raise ValueError(f"it has {len(cells)} columns, and needs {max(indices) + 1}")
    timestamp, *lengths = [cells[index] for index in indices]
    if timestamp.upper() == "TIMESTAMP":
        return None
    try:
        time = datetime.fromisoformat(timestamp)
    except ValueError:
        example = "2024-03-01 09:00:00.1"
        raise ValueError(f"TIMESTAMP must be like {example}, not {timestamp[:40]!r}") from None
    for column, text in zip(_AZURE_COLUMNS[1:], lengths, strict=True):
        if not (re.fullmatch(r"[0-9]{1,9}(\.0)?", text) and float(text) <= _MAX_CSV_TOKENS):
            raise ValueError(
                f"{column} must be a whole number from 0 to {_MAX_CSV_TOKENS}, not {text[:40]!r}"
            )
    input_tokens, output_tokens = (int(float(text)) for text in lengths)
    time_ms = time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1000
    return _Row(time_ms, max(input_tokens, 1), output_tokens, [])


def _parse_json_line(line: str) -> _Row:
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
    is_bailian = "parent_chat_id" in given
    row = validate_object(_BailianLine if is_bailian else _JsonLine, given)
    _check_num_blocks(row, _BAILIAN_BLOCK_TOKENS if is_bailian else BLOCK_TOKENS)
    if not is_bailian:
        return _Row(row.timestamp, row.input_length, row.output_length, row.hash_ids)
    size, ids = BLOCK_TOKENS // _BAILIAN_BLOCK_TOKENS, row.hash_ids
    keys = [hash(tuple(ids[start : start + size])) for start in range(0, len(ids), size)]
    return _Row(row.timestamp * 1000, row.input_length, row.output_length, keys)


def _check_num_blocks(row: _JsonLine, block_tokens: int) -> None:
    num_blocks = math.ceil(row.input_length / block_tokens)
    # Some tools give the short last block no id.
    if len(row.hash_ids) not in (row.input_length // block_tokens, num_blocks):
        raise ValueError(
            f"it has {len(row.hash_ids)} hash_ids, but {row.input_length} tokens make "
            f"{num_blocks} blocks of {block_tokens}"
        )


def _arrival_order(row: _Row) -> tuple[object, ...]:
    """A sort key that does not depend on the order of the file's lines.

    A trace numbers its blocks as they first occur, so among requests with equal timestamps the
    last block's id tells which came first.
    """
    return row.time_ms, row.block_keys[-1:], row.block_keys, row.input_tokens, row.output_tokens
