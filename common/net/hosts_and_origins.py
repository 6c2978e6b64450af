"""Parses `--allowed-hosts` and `--allowed-origins`, and checks a request's `Host` header."""

import re
from collections.abc import Collection

from kvrelay.common.net.addresses import WILDCARDS, host_without_port, is_loopback

_HOST = r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def allowed_host(text: str) -> str:
    """Parse a host name or an address. Any port is dropped: a proxy or tunnel may change it."""
    if not re.fullmatch(rf"\*|({_HOST})(:\d+)?|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]+", text.lower()):
        raise ValueError(f"{text!r} is not a host name such as llm.example.com, an address, or *")
    return host_without_port(text)


def allowed_origin(text: str) -> str:
    """Parse an origin into the form in which a browser sends it, without a default port."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(rf"\*|[a-z][a-z0-9+.-]*://({_HOST})(:\d+)?", origin):
        raise ValueError(f"{text!r} is not an origin such as https://chat.example.com, or *")
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))


def is_own_host(header: str, names: Collection[str]) -> bool:
    """Whether a `Host` header names loopback or one of `names`.

    Any other name may be a web page's own domain, which its owner has pointed at 127.0.0.1 (DNS
    rebinding).
    """
    name = host_without_port(header)
    if name in (*names, *WILDCARDS) or "*" in names or name.rpartition(".")[2] == "localhost":
        return True
    try:
        return is_loopback(name)
    except ValueError:  # `name` is a DNS name, not an IP address.
        return False
