"""Host names and origins, in the form in which a browser sends them."""

import re
from collections.abc import Collection

from kvrelay.common.net.addresses import WILDCARDS, host_without_port, is_loopback

_HOST = r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def allowed_host(text: str) -> str:
    """A name or an address. Any port is dropped, since a proxy or a tunnel may change it."""
    if not re.fullmatch(rf"\*|({_HOST})(:\d+)?|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]+", text.lower()):
        raise ValueError(f"{text!r} is not a host name such as llm.example.com, an address, or *")
    return host_without_port(text)


def allowed_origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(rf"\*|[a-z][a-z0-9+.-]*://({_HOST})(:\d+)?", origin):
        raise ValueError(f"{text!r} is not an origin such as https://chat.example.com, or *")
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))


def is_own_host(header: str, names: Collection[str]) -> bool:
    """Whether a `Host` header names loopback or one of `names`, and not a web page's own domain."""
    name = host_without_port(header)
    if name in (*names, *WILDCARDS) or "*" in names or name.rpartition(".")[2] == "localhost":
        return True
    try:
        return is_loopback(name)
    except ValueError:  # A DNS name.
        return False
