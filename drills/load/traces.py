"""Reads a Mooncake trace: JSON lines, as people save them."""

import codecs
import gzip
import json
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any

from kvrelay.common.errors import ConfigError

BLOCK_TOKENS = 512
_MAX_TOKENS = 2**31
_MAX_LINE_LENGTH = 16 << 20


@dataclass(frozen=True)
class TraceRequest:
    arrival_s: float  # From the first request's.
    input_tokens: int
    output_tokens: int
    blocks: list[int]  # Equal ids mean an equal prefix. They count from 0, in order of first use.


def read_trace(path: Path) -> list[TraceRequest]:
    """In order of arrival. The order of the file's lines makes no difference."""
    rows, number = [], 0
    try:
        for number, line in enumerate(_lines(path), 1):
            # Files that were joined have a byte order mark at the start of each part.
            if line := line.strip("\ufeff\x1a \t\r\n"):
                try:
                    rows.append(_parse(line))
                except ValueError as error:
                    raise ConfigError(f"{path}, line {number}: {error}") from None
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        where = f" after line {number}" if number else ""
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise ConfigError(f"cannot read {path}{where}: {cause}") from error
    if not rows:
        raise ConfigError(f"{path} holds no requests")
    # Ids are given out as they first occur, so among equal times the last one tells the order.
    rows.sort(key=lambda row: (row[0], row[3][-1], row[3], row[1], row[2]))
    ids: dict[int, int] = {}
    return [
        TraceRequest(
            (time_ms - rows[0][0]) / 1000,
            input_tokens,
            output_tokens,
            [ids.setdefault(block, len(ids)) for block in blocks],
        )
        for time_ms, input_tokens, output_tokens, blocks in rows
    ]


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        data: BufferedReader | gzip.GzipFile = file
        if file.peek(2).startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=file)
        is_wide = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Text in another encoding can only be in a field that we do not read.
        text = TextIOWrapper(data, "utf-16" if is_wide else "utf-8", errors="replace")
        yield from iter(lambda: text.readline(_MAX_LINE_LENGTH), "")


def _parse(line: str) -> tuple[float, int, int, list[int]]:
    try:
        row = json.loads(line)
    except (json.JSONDecodeError, RecursionError) as error:
        cause = (
            f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        )
        raise ValueError(
            f"it is not JSON ({cause}). A trace has one object on each line."
        ) from None
    if not isinstance(row, dict):
        raise ValueError("it is not a JSON object. A trace has one on each line.")
    for name in ("timestamp", "input_length", "output_length", "hash_ids"):
        if name not in row:
            raise ValueError(f"it has no {name}")
    if type(time_ms := row["timestamp"]) not in (int, float) or not abs(time_ms) < 1e18:
        raise ValueError(f"timestamp must be a number of milliseconds, not {_shown(time_ms)}")
    if not isinstance(blocks := row["hash_ids"], list) or not blocks:
        raise ValueError(f"hash_ids must be a list with an id for each block, not {_shown(blocks)}")
    input_tokens = _whole("input_length", row["input_length"], 1, _MAX_TOKENS)
    # Some tools give the short last block no id.
    if len(blocks) not in (input_tokens // BLOCK_TOKENS, math.ceil(input_tokens / BLOCK_TOKENS)):
        raise ValueError(
            f"it has {len(blocks)} hash_ids, but {input_tokens} tokens make "
            f"{math.ceil(input_tokens / BLOCK_TOKENS)} blocks of {BLOCK_TOKENS}"
        )
    output_tokens = _whole("output_length", row["output_length"], 0, _MAX_TOKENS)
    return time_ms, input_tokens, output_tokens, [_whole("each hash id", each) for each in blocks]


def _whole(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if type(value) is not int or not low <= value <= high:
        limits = f" from {low} to {high}" if high < math.inf else ""
        raise ValueError(f"{name} must be a whole number{limits}, not {_shown(value)}")
    return value


def _shown(value: Any) -> str:
    return json.dumps(value)[:40]
