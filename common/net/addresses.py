"""Parses and resolves network addresses, and opens listening sockets."""

import contextlib
import errno
import ipaddress
import socket

from kvrelay.common.errors import ConfigError

WILDCARDS = ("0.0.0.0", "::")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def host_without_port(authority: str) -> str:
    """The name or address in a `Host` header, in lower case and without its port or brackets."""
    if authority.startswith("["):
        return authority[1:].partition("]")[0].lower()
    name = authority.partition(":")[0] if authority.count(":") == 1 else authority
    return name.lower().removesuffix(".")


def listen(host: str, port: int = 0, flag: str = "--port") -> socket.socket:
    """Open a listening TCP socket. On `::` it takes IPv4 clients too.

    If the port is in use, the error tells the user to choose another with `flag`.
    """
    ip = resolve(host)
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    try:
        is_dual_stack = ip == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(
            (ip, port), family=family, backlog=2048, dualstack_ipv6=is_dual_stack
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"port {port} on {host} is already in use. Choose another with {flag}."
            ) from error
        raise ConfigError(f"cannot listen on {join_address(host, port)}: {error}") from error


def resolve(host: str) -> str:
    """The address to listen on for `host`: its first IPv4 address, or else its first IPv6 one."""
    try:
        found = socket.getaddrinfo(host.strip("[]") or WILDCARDS[0], None)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host}: {error}") from error
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def advertisable_host(host: str) -> str:
    """The form of `host` to give to peers.

    A name that has only IPv6 addresses is replaced by one of them, because ZMQ resolves names to
    IPv4 only.
    """
    with contextlib.suppress(ConfigError):  # The name may be known only to the other machines.
        if ":" in (ip := resolve(host)):
            return ip
    return host


def is_loopback(ip: str) -> bool:
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
