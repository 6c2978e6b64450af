"""Parses the `--storage-cache` URL of a remote KV store: Mooncake Store or LMCache.

A URL has the form SCHEME://HOST:PORT?OPTION=VALUE. Each rank runs the store's client library in a
child process, as `remote_store.py` explains.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from kvrelay.common.net.addresses import split_address


def _gigabytes(text: str) -> str:
    if not math.isfinite(size := float(text)) or not 0 <= size <= 1e6:
        raise ValueError(f"{text} is not a size in GB")
    return text


def _positive_gigabytes(text: str) -> str:
    if float(_gigabytes(text)) < 0.001:
        raise ValueError("it must be at least 0.001")
    return text


def _protocol(text: str) -> str:
    if text not in ("tcp", "rdma"):
        raise ValueError(f"{text} is neither tcp nor rdma")
    return text


@dataclass(frozen=True)
class StoreServerKind:
    """What kvrelay knows about one URL scheme without importing its library."""

    client: str  # The module that runs the client library, in the child process.
    options: dict[str, Callable[[str], str]]  # The validator of each URL option.
    install_hint: str  # Shown if the library does not load.
    warning: str | None = None  # Logged when the store is opened.


SERVER_KINDS = {
    "mooncake": StoreServerKind(
        "kvrelay.storage.remote.mooncake_store",
        {
            "segment_gb": _gigabytes,
            "buffer_gb": _positive_gigabytes,
            "protocol": _protocol,
            "devices": str,
            "local_host": str,
        },
        "In a clone, run: pip install '.[mooncake]' && "
        "apt-get install libibverbs1 libnuma1 libcurl4",
        "Mooncake Store listens on every interface and does not authenticate: whoever reaches this "
        "machine or the master can read and forge stored pages. Keep both behind a firewall.",
    ),
    "lmcache": StoreServerKind(
        "kvrelay.storage.remote.lmcache_store",
        {},
        "Run: pip install --no-deps lmcache==0.5.7.post1",
    ),
}


@dataclass(frozen=True)
class StoreServerUrl:
    """A parsed and validated URL of a store's server."""

    kind: StoreServerKind
    host: str
    port: int
    options: dict[str, str]


def parse_server(location: str) -> StoreServerUrl:
    """Parse a URL whose scheme is in `SERVER_KINDS`. Raise `ValueError` if it is malformed."""
    url = urlsplit(location)
    if "@" in url.netloc or url.path not in ("", "/") or url.fragment:
        raise ValueError(f"a {url.scheme} store is named {url.scheme}://HOST:PORT")
    kind = SERVER_KINDS[url.scheme]
    options = {}
    for name, value in parse_qsl(url.query, keep_blank_values=True):
        if name not in kind.options:
            known = ", ".join(kind.options) or "none"
            raise ValueError(f"{url.scheme}:// has no option {name!r}. It has: {known}")
        try:
            options[name] = kind.options[name](value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    return StoreServerUrl(kind, *split_address(url.netloc), options)
