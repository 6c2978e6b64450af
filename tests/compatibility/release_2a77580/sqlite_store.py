"""A third party's store, as small as one can be."""

import contextlib
import sqlite3


class SqliteStore:
    def __init__(self, location, max_bytes):
        self._path = location.removeprefix("sqlite://")
        self.max_bytes = max_bytes
        self._run("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB)")

    def contains(self, keys):
        return [bool(self._run("SELECT 1 FROM entries WHERE key = ?", key)) for key in keys]

    def read(self, key):
        return (self._run("SELECT value FROM entries WHERE key = ?", key) or [None])[0]

    def write(self, key, parts):
        self._run("INSERT OR IGNORE INTO entries VALUES (?, ?)", key, b"".join(parts))

    def delete(self, key):
        self._run("DELETE FROM entries WHERE key = ?", key)

    def close(self):
        pass

    def _run(self, statement, *values):
        with contextlib.closing(sqlite3.connect(self._path, 60)) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            return database.execute(statement, values).fetchone()
