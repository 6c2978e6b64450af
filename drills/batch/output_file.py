"""The file of a batch's results, in OpenAI's output format: locking, resuming and appending."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from kvrelay.common.errors import ConfigError
from kvrelay.drills.batch.input_file import RESULT_ID_PREFIX, BatchLine, CustomId
from kvrelay.drills.batch.ledger import Ledger

_LINE_START = b'{"id": "' + RESULT_ID_PREFIX.encode()
_MAX_LINE_BYTES = 1 << 30


@dataclass(frozen=True)
class Result:
    """One line of the output. The fields are the line's keys."""

    id: str
    custom_id: CustomId | None
    response: dict[str, Any] | None  # The server's reply: `status_code`, `request_id` and `body`.
    error: dict[str, str] | None  # For a line that did not succeed: `code` and `message`.

    @classmethod
    def of_failure(
        cls, line: BatchLine, code: str, cause: str, response: dict[str, Any] | None = None
    ) -> Self:
        error = {"code": code, "message": f"line {line.number}: {cause}"}
        return cls(line.result_id, line.custom_id, response, error)


class OutputFile:
    """The results file of one run, which holds a lock on the file until `close`."""

    def __init__(self, path: Path) -> None:
        self.num_results = self.num_failed = 0
        self.first_error = ""
        self._name, self._path = path, path.resolve()
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} must be a regular file, which a later run can resume from")
        with self._write_errors():
            self._file = self._open_locked(self._path)

    def close(self) -> None:
        with self._write_errors(), self._file:
            os.fsync(self._file.fileno())

    def append(self, result: Result) -> None:
        data = json.dumps(vars(result)).encode() + b"\n"
        with self._write_errors():
            while data:
                data = data[self._file.write(data) :]
        self._count(result)

    def resume(self, ledger: Ledger, *, retry_failed: bool, drop_stale: bool) -> None:
        """Mark an earlier run's results as answered in `ledger`, and delete the obsolete results.

        A partial last line is always deleted, and failures are deleted with `retry_failed`. A
        *stale* result answers a request that the input no longer has. A stale failure is deleted,
        but a stale success raises unless `drop_stale`. If this method raises, the file is intact.
        """

        def is_kept(result: Result | None) -> bool:
            if result is None or (result.error and retry_failed):
                return False
            if not (is_expected := ledger.expects(result.id)) and not (result.error or drop_stale):
                raise ConfigError(
                    f"{self._name} has a result for the custom_id {json.dumps(result.custom_id)}, "
                    "but the input has changed that request or lacks it. Name another output file, "
                    "or add --drop-stale to delete such results and send the changed requests."
                )
            return is_expected

        with self._write_errors():
            kept_bytes, needs_rewrite, is_after_removal = 0, False, False
            for line, result in self._read():
                if result and is_kept(result):
                    kept_bytes += len(line)
                    needs_rewrite |= is_after_removal or not line.endswith(b"\n")
                    if ledger.mark_answered(result.id):
                        self._count(result)
                else:
                    is_after_removal = True
            if needs_rewrite:
                self._rewrite(is_kept)
            elif is_after_removal:
                self._file.truncate(kept_bytes)

    def _count(self, result: Result) -> None:
        self.num_results += 1
        if result.error:
            self.num_failed += 1
            self.first_error = self.first_error or str(result.error.get("message"))

    def _read(self) -> Iterator[tuple[bytes, Result | None]]:
        """Yield each line with its result. A blank line, or one cut short, has None."""
        with self._path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
                if not (result := _parse_result(line)) and not _is_cut_short(line):
                    raise ConfigError(
                        f"line {number} of {self._name} is not a result of `kvrelay batch`, so the "
                        "file was left alone. Delete that line, or name another output file."
                    )
                yield line, result

    def _rewrite(self, is_kept: Callable[[Result | None], bool]) -> None:
        """Atomically replace the file with a copy that has only the results to keep."""
        partial = self._path.with_name(f".{self._path.name}.partial")
        partial.unlink(missing_ok=True)
        replacement = self._open_locked(partial)
        try:
            shutil.copymode(self._path, partial)
            with partial.open("ab") as copy:
                copy.writelines(
                    line.rstrip() + b"\n" for line, result in self._read() if is_kept(result)
                )
            os.fsync(replacement.fileno())
            partial.replace(self._path)
            self._file, replacement = replacement, self._file
        finally:
            replacement.close()
            partial.unlink(missing_ok=True)

    def _open_locked(self, path: Path) -> BinaryIO:
        file = path.open("ab", buffering=0)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another run may have replaced the file between the two calls above.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()
        raise ConfigError(f"another `kvrelay batch` is writing {self._name}. Wait for it to end.")

    @contextlib.contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"cannot write {self._name}: {error.strerror}") from error


def _parse_result(line: bytes) -> Result | None:
    try:
        given = json.loads(line)
        result = Result(given["id"], given["custom_id"], given["response"], given["error"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    is_ours = str(result.id).startswith(RESULT_ID_PREFIX) and str(result.id).isascii()
    return result if is_ours and isinstance(result.error, dict | None) else None


def _is_cut_short(line: bytes) -> bool:
    """Whether `line` is blank, or is the start of a result that a kill left at the file's end."""
    text = line.strip(b"\0 \t\r\n")  # After a power failure, a file's end may read as zeros.
    return not text or (
        not line.endswith(b"\n") and _LINE_START.startswith(text[: len(_LINE_START)])
    )
