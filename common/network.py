"""Addresses and listening sockets."""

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


def listen(host: str, port: int = 0, flag: str = "--port") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"port {port} on {host} is already in use. Choose another with {flag}."
            ) from error
        raise ConfigError(f"cannot listen on {join_address(host, port)}: {error}") from error


def resolve(host: str) -> str:
    """The address that a socket bound to `host` would have. Nothing is opened."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return str(socket.getaddrinfo(host or WILDCARDS[0], None, family)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host}: {error}") from error


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback
