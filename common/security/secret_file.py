"""The default cluster secret, for routers and workers that start without --cluster-secret.

It is kept in a private file, so that all the programs of one account on one machine share it.
"""

import contextlib
import os
import secrets
import stat
import tempfile
from pathlib import Path

from kvrelay.common.errors import ConfigError

_FILE_NAME = "cluster-secret"
_SECRET_LENGTH = 64
_REMEDY = "Set XDG_STATE_HOME to a folder of your own, or give --cluster-secret."


def machine_secret() -> str:
    """Read the secret from a file that only this account can read. The first caller makes it."""
    try:
        folder = _private_folder()
        if not (path := folder / _FILE_NAME).exists():
            # Write a temporary file, then link it into place. If several programs start together,
            # only the first link succeeds, and all of them read that file.
            with tempfile.NamedTemporaryFile("w", dir=folder) as temp_file:
                temp_file.write(secrets.token_hex(_SECRET_LENGTH // 2))
                temp_file.flush()
                os.fsync(temp_file.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(temp_file.name, path)
        _check_private(path, stat.S_IFREG)
        with path.open(errors="replace") as file:
            secret = file.read(2 * _SECRET_LENGTH).strip()
    except OSError as error:
        raise ConfigError(f"cannot keep a cluster secret in a file: {error}. {_REMEDY}") from error
    if len(secret) != _SECRET_LENGTH:
        raise ConfigError(f"{path} is damaged. Delete it, and restart every router and worker.")
    return secret


def _private_folder() -> Path:
    """Make and return the secret's folder: in the account's state folder, or else in /tmp."""
    state = os.environ.get("XDG_STATE_HOME", "")
    folder = Path(state or os.path.expanduser("~/.local/state"), "kvrelay")  # noqa: PTH111
    if not state and not _is_usable(folder):
        folder = Path(tempfile.gettempdir(), f"kvrelay-{os.geteuid()}")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    _check_private(folder, stat.S_IFDIR)
    return folder


def _is_usable(folder: Path) -> bool:
    """Whether the folder holds the secret's file already, or this account can write there."""
    if not folder.is_absolute():
        return False
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return (folder / _FILE_NAME).exists() or os.access(folder, os.W_OK)
    except OSError:
        return False


def _check_private(path: Path, file_type: int) -> None:
    """Raise if another account could read the secret, or could have chosen it."""
    found = path.lstat()
    if stat.S_IFMT(found.st_mode) != file_type or found.st_uid != os.geteuid():
        what = "folder" if file_type == stat.S_IFDIR else "file"
        raise ConfigError(f"{path} must be a {what} that you own, and no link. {_REMEDY}")
    if found.st_mode & (0o022 if file_type == stat.S_IFDIR else 0o077):
        raise ConfigError(f"other accounts have access to {path}. Delete it. {_REMEDY}")
