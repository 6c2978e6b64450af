"""The lines of a batch, and which of them have a result, in a temporary database on disk."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator

from kvrelay.common.errors import KvrelayError
from kvrelay.drills.batch.input_file import BatchLine

_LINE_COLUMNS = "number, custom_id, url, body, problem"


class Ledger:
    """A copy of the input for one run.

    With the copy on disk, a batch may be larger than memory, may come from a pipe, and is not
    affected if its file is edited during the run.
    """

    def __init__(self, database: sqlite3.Connection, lines: Iterable[BatchLine]) -> None:
        self._database = database
        database.executescript(
            f"""PRAGMA journal_mode = OFF;
            CREATE TABLE lines (result_id TEXT UNIQUE, {_LINE_COLUMNS}, UNIQUE (custom_id));
            CREATE TABLE answered (result_id TEXT PRIMARY KEY) WITHOUT ROWID;"""
        )
        self.num_lines = self.num_requests = 0
        for line in lines:
            self._add(line)

    def _add(self, line: BatchLine) -> None:
        custom_id = None if line.custom_id is None else json.dumps(line.custom_id)
        query = "SELECT number FROM lines WHERE custom_id = ?"
        if earlier := self._database.execute(query, [custom_id]).fetchone():
            # The error gets a null custom_id, so that it is not read as the earlier line's result.
            problem = f"line {earlier[0]} already has the custom_id {custom_id}"
            line, custom_id = BatchLine(line.number, None, problem=problem), None
        row = line.result_id, line.number, custom_id, line.url, line.body, json.dumps(line.problem)
        self._database.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)", row)
        self.num_lines += 1
        self.num_requests += not line.problem

    def expects(self, result_id: str) -> bool:
        """Whether `result_id` belongs to a line of the input."""
        query = "SELECT 1 FROM lines WHERE result_id = ?"
        return self._database.execute(query, [result_id]).fetchone() is not None

    def mark_answered(self, result_id: str) -> bool:
        """Record that an earlier run wrote this result. Return False for a duplicate result."""
        query = "INSERT OR IGNORE INTO answered VALUES (?)"
        return self._database.execute(query, [result_id]).rowcount == 1

    def unanswered(self) -> Iterator[BatchLine]:
        """The lines for which no earlier run wrote a result, in the order of the file."""
        rows = self._database.execute(
            f"SELECT {_LINE_COLUMNS} FROM lines WHERE result_id NOT IN answered ORDER BY rowid"
        )
        for number, custom_id, url, body, problem in rows:
            yield BatchLine(number, json.loads(custom_id or "null"), url, body, json.loads(problem))


@contextlib.contextmanager
def open_ledger(lines: Iterable[BatchLine]) -> Iterator[Ledger]:
    try:
        # SQLite unlinks an unnamed database once it is open, so a killed run leaves no file behind.
        with contextlib.closing(sqlite3.connect("")) as database:
            yield Ledger(database, lines)
    except sqlite3.OperationalError as error:
        raise KvrelayError(
            f"cannot keep a temporary copy of the input: {error}. "
            "Set TMPDIR to a folder with room for the copy."
        ) from error
