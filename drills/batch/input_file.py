"""Reads a batch's requests: one JSON object a line, gzipped or not, in UTF-8 or UTF-16."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader, TextIOWrapper
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from kvrelay.common.errors import ConfigError
from kvrelay.common.validation import validate_object

RESULT_ID_PREFIX = "batch_req_"
MAX_LINE_CHARS = 16 << 20  # The router takes no larger body.
_MAX_CUSTOM_ID_CHARS = 512
# Well below Python's recursion limit, so that a body that was read can also be sent.
_MAX_DEPTH = 256

CustomId = str | int  # OpenAI requires a string, but ids exported from a table are often numbers.


@dataclass(frozen=True)
class BatchLine:
    """One line of the input: a request to send, or the reason why the line holds none."""

    number: int
    custom_id: CustomId | None
    url: str = ""
    body: str = ""  # As JSON.
    problem: str = ""

    @property
    def result_id(self) -> str:
        """The `id` of this line's result.

        The id is a hash of the request, so a later run can tell whether a result answers the line
        as it is now. A request keeps its id when it moves to another line.
        """
        content = [self.number, self.problem] if self.problem else [self.url, self.body]
        digest = hashlib.sha256(json.dumps([self.custom_id, *content]).encode())
        return RESULT_ID_PREFIX + digest.hexdigest()[:32]


class _Request(BaseModel):
    method: Literal["POST", "post"] = Field("POST", description="POST")
    # A line can name only these routes, so a file cannot send the user's key anywhere else.
    url: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"] = (
        Field(description="/v1/chat/completions, /v1/completions, /v1/responses or /v1/messages")
    )
    body: dict[str, Any] = Field(description="a JSON object")


def read_batch(path: Path, model: str | None) -> Iterator[BatchLine]:
    """Yield each line that is not blank. If `model` is given, it replaces each request's model."""
    try:
        for number, text in enumerate(_read_lines(path), 1):
            if text is None:
                yield BatchLine(number, None, problem=f"it is over {MAX_LINE_CHARS >> 20} MiB long")
            # Strip the byte order marks and DOS end-of-file marks that concatenated files have.
            elif text := text.strip("\ufeff\x1a \t\r\n"):
                yield _parse_line(number, text, model)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise ConfigError(f"cannot read {path}: {cause}") from error


def _read_lines(path: Path) -> Iterator[str | None]:
    """Yield each line of the file, or None for a line that is too long."""
    with path.open("rb") as file:
        data: BufferedReader | gzip.GzipFile = file
        if file.peek(2).startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=file)
        text = TextIOWrapper(data, json.detect_encoding(data.peek(4)), errors="surrogateescape")
        while line := text.readline(MAX_LINE_CHARS + 1):
            is_too_long = len(line.removesuffix("\n")) > MAX_LINE_CHARS
            yield None if is_too_long else line
            while is_too_long and line and not line.endswith("\n"):
                line = text.readline(MAX_LINE_CHARS)


def _custom_id_of(given: dict[str, Any]) -> CustomId:
    custom_id: CustomId | None = given.get("custom_id")
    if custom_id is None:
        raise ValueError("it has no custom_id")
    if type(custom_id) not in (str, int) or not 0 < len(str(custom_id)) <= _MAX_CUSTOM_ID_CHARS:
        raise ValueError(f"custom_id must be a text of 1 to {_MAX_CUSTOM_ID_CHARS} characters")
    return custom_id


def _is_too_deep(body: dict[str, Any]) -> bool:
    level: list[Any] = [body]
    for _ in range(_MAX_DEPTH):
        values = chain.from_iterable(v.values() if isinstance(v, dict) else v for v in level)
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return False
    return True


def _parse_line(number: int, text: str, model: str | None) -> BatchLine:
    custom_id = None
    try:
        given = json.loads(text)
        if not isinstance(given, dict):
            raise ValueError("it is not a JSON object. A batch has one on each line")
        custom_id = _custom_id_of(given)
        text.encode()  # Bytes that did not decode are lone surrogates, which do not encode.
        request = validate_object(_Request, given)
        if _is_too_deep(request.body):
            raise RecursionError
        body = request.body | ({"model": model} if model else {})
        # Drop streaming, since a result holds one whole reply. Sort the fields, so that their order
        # in the file does not change `result_id`.
        fields = {key: body[key] for key in sorted(body.keys() - {"stream", "stream_options"})}
        return BatchLine(number, custom_id, request.url, json.dumps(fields))
    except json.JSONDecodeError as error:
        problem = f"it is not JSON ({error.msg}, column {error.colno})"
        if text in ("[", "{"):  # The start of an indented JSON file.
            problem += ". A batch has one whole object on each line"
    except UnicodeEncodeError as error:
        problem = f"column {error.start + 1} is not UTF-8. Save the file as UTF-8"
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error)
    return BatchLine(number, custom_id, problem=problem)
