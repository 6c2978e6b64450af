"""Names a checkpoint by all of its bytes.

Workers pair by a sample of theirs. Stored pages outlive a change of weights, however small.
"""

import contextlib
import hashlib
from pathlib import Path

from kvrelay.common.checkpoint import weight_files
from kvrelay.common.machine import cache_folder

_DIGEST_CHARACTERS = 32


def whole_revision(folder: Path) -> str:
    digests = sorted(map(_digest, weight_files(folder)))
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:_DIGEST_CHARACTERS]


def _digest(path: Path) -> str:
    """Remembered until the file changes, which its ctime shows even if its mtime is put back."""
    import xxhash

    status = path.stat()
    version = repr((path.resolve(), status.st_ino, status.st_size, status.st_ctime_ns))
    note = cache_folder() / "kvrelay" / "weights" / hashlib.sha256(version.encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        if len(known := note.read_text()) == _DIGEST_CHARACTERS:
            return known
    with path.open("rb") as file:
        digest = xxhash.xxh3_128()
        while block := file.read(1 << 20):
            digest.update(block)
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest.hexdigest())  # One that is cut short has the wrong length.
    return digest.hexdigest()
