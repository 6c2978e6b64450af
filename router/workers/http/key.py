"""The API key that the router shows to other engines' servers."""

import json
import logging
import re
from pathlib import Path

from kvrelay.common.errors import ConfigError

logger = logging.getLogger(__name__)

_MAX_KEY_BYTES = 8192
_KEY = re.compile(rf"[!-~]{{1,{_MAX_KEY_BYTES}}}")


class ServerKey:
    """The key in --worker-api-key-file, or else that of --worker-api-key."""

    def __init__(self, key: str | None, path: str | None) -> None:
        """Raises `ConfigError` if the file holds no key."""
        self._path = path
        self._key = _read_key(path) if path else key or ""

    def read(self) -> str:
        """The current key, or "" for none. While the file is damaged, the last key stays."""
        if self._path:
            try:
                self._key = _read_key(self._path)
            except ConfigError as error:
                logger.warning("%s", error)
        return self._key


def _read_key(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(4 * _MAX_KEY_BYTES)
    except OSError as error:
        raise ConfigError(f"cannot read --worker-api-key-file: {error}") from error
    key = data.decode(json.detect_encoding(data), errors="replace").strip()
    if not _KEY.fullmatch(key):
        raise ConfigError(f"--worker-api-key-file {path} must hold one key, and nothing else")
    return key
