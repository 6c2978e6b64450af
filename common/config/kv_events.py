"""`--kv-events-config`, which takes SGLang's JSON."""

import json
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

from kvrelay.common.net.addresses import join_address, split_address


class OpenEventSockets(NamedTuple):
    """Which of a worker's two event sockets serve readers that lack the cluster secret."""

    live: bool
    replay: bool


@dataclass(frozen=True)
class KVEventsConfig:
    publisher: str = "zmq"
    endpoint: tuple[str, int] | None = None
    replay_endpoint: tuple[str, int] | None = None
    topic: str = ""
    buffer_steps: int = 10_000
    hwm: int = 10_000
    format: str = "default"
    open: bool | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            given = json.loads(text)
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not JSON: {error}") from None
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        given.pop("max_queue_size", None)  # We have no queue between the cache and the socket.
        if given.pop("bind", True) is not True:
            raise ValueError("bind must be true: routers connect to workers")
        return cls(**{k: _checked(k, value) for k, value in given.items() if value is not None})

    def __str__(self) -> str:
        """What `parse` reads."""
        given = {
            k: f"tcp://{join_address(*v)}" if type(v) is tuple else v for k, v in vars(self).items()
        }
        return json.dumps(given)

    def open_sockets(self, *, secret_is_given: bool) -> OpenEventSockets:
        """Which sockets serve readers that lack the cluster secret.

        Without the key `open`, a named endpoint or Dynamo's format asks for open sockets, since
        only another project's indexer needs those keys. With --cluster-secret they do not.
        If the config names an endpoint, a socket whose endpoint it does not name stays closed.
        """
        named = OpenEventSockets(bool(self.endpoint), bool(self.replay_endpoint))
        is_implied = not secret_is_given and (any(named) or self.format == "dynamo")
        if not (is_implied if self.open is None else self.open):
            return OpenEventSockets(False, False)
        return named if any(named) else OpenEventSockets(True, True)

    def shifted(self, offset: int) -> Self:
        """For one of several workers on a host, which cannot share a port."""
        live, replay = (
            at and (at[0], at[1] + offset) for at in (self.endpoint, self.replay_endpoint)
        )
        return replace(self, endpoint=live, replay_endpoint=replay)


_CHOICES = {"publisher": ("zmq", "null"), "format": ("default", "dynamo")}


def _checked(key: str, value: Any) -> Any:
    keys = [field.name for field in fields(KVEventsConfig)]
    if key not in keys:
        raise ValueError(f"{key!r} is not one of the keys {', '.join(keys)}")
    if key in ("buffer_steps", "hwm"):
        if type(value) is not int or not 1 <= value <= 10**8:
            raise ValueError(f"{key} must be a whole number from 1 to {10**8}")
    elif key == "open":
        if not isinstance(value, bool):
            raise ValueError("open must be true or false")
    elif not isinstance(value, str):
        raise ValueError(f"{key} must be a string")
    elif value not in _CHOICES.get(key, [value]):
        raise ValueError(f"{key} must be {' or '.join(_CHOICES[key])}")
    elif key.endswith("endpoint"):
        if not value.startswith("tcp://"):
            raise ValueError(f"{key} must be tcp://HOST:PORT")
        host, port = split_address(value.removeprefix("tcp://"))
        return {"*": "0.0.0.0", "localhost": "127.0.0.1"}.get(host, host), port
    return value
