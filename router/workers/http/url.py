"""The URL by which an operator names another engine's server, as in `--decode URL`."""

from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import parse_qsl, urlsplit

from kvrelay.common.net.addresses import join_address, split_address

_DEFAULT_PORTS = {"http": 80, "https": 443}
_OPTIONS = ("kv_events", "replay", "model")
_MAX_URL_CHARS = 2048

HostPort = tuple[str, int]


@dataclass(frozen=True)
class ServerUrl:
    """Where a server listens, and the options in its URL's query."""

    scheme: str
    host: str
    port: int
    kv_events: HostPort | None = None  # The ZMQ socket on which the server publishes KV events.
    replay: HostPort | None = None  # The ZMQ socket that sends missed KV events again.
    # One of the server's names for its model. With it, the operator vouches that the server has the
    # router's model, although the two load that model from differently named places.
    model: str = ""
    dns_name: str = ""  # The name that `host` was resolved from, for the `Host` header and TLS.

    def __str__(self) -> str:
        return f"{self.scheme}://{join_address(self.host, self.port)}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `ValueError`. No message repeats the URL, which could hold a key by mistake."""
        if len(text) > _MAX_URL_CHARS:
            raise ValueError(f"a server's URL may have at most {_MAX_URL_CHARS} characters")
        url = urlsplit(text)
        if url.username is not None:
            raise ValueError("a server's URL cannot hold a key. Use --worker-api-key-file.")
        try:
            port = url.port
        except ValueError:
            raise ValueError("a server's port must be a number up to 65535") from None
        if url.scheme not in _DEFAULT_PORTS or not url.hostname or port == 0:
            raise ValueError("a server's URL must start with http://HOST:PORT or https://HOST:PORT")
        if url.path.rstrip("/") not in ("", "/v1"):
            raise ValueError("a server's URL cannot have a path")
        options = dict(pairs := parse_qsl(url.query, keep_blank_values=True))
        if options.keys() - set(_OPTIONS) or len(options) < len(pairs):
            raise ValueError(f"a server's URL takes only {', '.join(_OPTIONS)}, each at most once")
        if "replay" in options and "kv_events" not in options:
            raise ValueError("replay in a server's URL needs kv_events too")
        return cls(
            url.scheme,
            url.hostname,
            port or _DEFAULT_PORTS[url.scheme],
            _zmq_endpoint(options, "kv_events", url.hostname),
            _zmq_endpoint(options, "replay", url.hostname),
            options.get("model", ""),
        )

    def matches(self, text: str) -> bool:
        """Whether `text` is this server's HOST:PORT, by its IP address or by its DNS name."""
        hosts = filter(None, (self.host, self.dns_name))
        names = [join_address(host, self.port) for host in hosts]
        if self.port == _DEFAULT_PORTS[self.scheme]:
            names += [name.rpartition(":")[0] for name in names]
        return text.lower() in names

    def at(self, ip: str) -> Self:
        """The URL of one of the servers behind this URL's host, with that server's own sockets."""

        def moved(endpoint: HostPort | None) -> HostPort | None:
            return (ip, endpoint[1]) if endpoint and endpoint[0] == self.host else endpoint

        return replace(
            self,
            host=ip,
            kv_events=moved(self.kv_events),
            replay=moved(self.replay),
            dns_name="" if ip == self.host else self.host,
        )


def parse_worker_address(role: str, text: str) -> HostPort | ServerUrl:
    """Parse a kvrelay worker's HOST:PORT, or a server's URL. Raises `ValueError`."""
    if "://" not in text:
        return split_address(text)
    if role != "decode":
        raise ValueError("another engine's server can only be a decode worker")
    return ServerUrl.parse(text)


def _zmq_endpoint(options: dict[str, str], name: str, server_host: str) -> HostPort | None:
    """The option's `tcp://HOST:PORT`, in which the host `*` means the server's host."""
    if name not in options:
        return None
    scheme, _, address = options[name].partition("://")
    try:
        host, port = split_address(address if scheme == "tcp" else "")
    except ValueError:
        raise ValueError(f"{name} in a server's URL must be tcp://HOST:PORT") from None
    return server_host if host == "*" else host.lower(), port
