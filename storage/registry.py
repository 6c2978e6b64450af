"""Turns the value of --storage-cache into a store: a folder, a built-in client or a plug-in."""

from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kvrelay.common.errors import ConfigError
from kvrelay.storage.base import Store
from kvrelay.storage.local.folder_store import FolderStore
from kvrelay.storage.remote.remote_store import RemoteStore
from kvrelay.storage.remote.servers import SERVER_KINDS, parse_server

STORE_ENTRY_POINTS = "kvrelay.stores"


def check_location(text: str) -> str:
    """Return `text` if it names a store, or raise `ValueError`. Opens and imports nothing."""
    scheme = _scheme(text)
    if scheme == "file":
        _folder(text)  # Raises if the path is malformed.
    elif scheme in SERVER_KINDS:
        parse_server(text)  # Raises if the URL is malformed.
    elif scheme not in (plug_ins := entry_points(group=STORE_ENTRY_POINTS).names):
        known = ", ".join(f"{name}://" for name in ("file", *SERVER_KINDS, *sorted(plug_ins)))
        raise ValueError(f"there is no store for {scheme}://. Give a folder, or one of {known}")
    return text


def is_local(location: str) -> bool:
    """Whether the location is a folder."""
    return _scheme(location) == "file"


def open_store(location: str, max_bytes: int) -> Store:
    """Open the store, and raise `ConfigError` only if it can never work.

    A store that is unreachable or full opens all the same, and its calls fail until that changes.
    """
    try:
        scheme = _scheme(check_location(location))
    except ValueError as error:
        raise ConfigError(f"--storage-cache: {error}") from error
    if scheme == "file":
        return FolderStore(_folder(location), max_bytes)
    if scheme in SERVER_KINDS:
        return RemoteStore(location)
    try:
        plug_in: Callable[[str, int], Store] = entry_points(group=STORE_ENTRY_POINTS)[scheme].load()
        return plug_in(location, max_bytes)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"--storage-cache: cannot open the {scheme} store: {error}") from error


def _scheme(location: str) -> str:
    scheme, separator, _ = location.partition("://")
    return scheme.lower() if separator else "file"


def _folder(location: str) -> Path:
    if "://" in location:
        url = urlsplit(location)
        if url.netloc not in ("", "localhost") or url.query or url.fragment:
            raise ValueError(f"{location!r} is not file:///PATH")
        location = unquote(url.path)
    if not location or "\0" in location:
        raise ValueError("the folder needs a name")
    try:
        return Path(location).expanduser()
    except RuntimeError as error:
        raise ValueError(f"{location!r} is in no known user's home") from error
