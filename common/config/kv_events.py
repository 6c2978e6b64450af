"""The settings of a worker's KV event stream, which `--kv-events-config` gives.

KV events tell routers about each change to the worker's prefix cache. A worker has two ZMQ sockets
for them: the *live* socket publishes new events, and the *replay* socket resends missed ones. A
socket is *open* if it neither authenticates its readers nor encrypts.
"""

import json
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from kvrelay.common.net.addresses import join_address


class UnauthenticatedSockets(NamedTuple):
    """Which of a worker's two event sockets serve readers that lack the cluster secret."""

    live: bool
    replay: bool


@dataclass(frozen=True)
class KVEventsConfig:
    """Where and how a worker publishes its KV events. The fields are named as in SGLang."""

    publisher: str = "zmq"  # "null" publishes nothing.
    endpoint: tuple[str, int] | None = None  # Host and port. None takes a free port.
    replay_endpoint: tuple[str, int] | None = None
    topic: str = ""
    buffer_steps: int = 10_000  # Batches of events that are kept for replay.
    hwm: int = 10_000  # ZMQ's high-water mark: batches that may queue for one reader.
    format: str = "default"
    # Serve readers without the cluster secret. See `unauthenticated_sockets`.
    open: bool | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Build the config from the flag's JSON. Raise `ValueError` on a mistake."""
        # Imported here because it needs pydantic, and the engine imports this module without it.
        from kvrelay.common.config.kv_events_json import read_kv_events_json

        return cls(**read_kv_events_json(text))

    def __str__(self) -> str:
        """The config as JSON that `parse` reads back."""
        given = {
            k: f"tcp://{join_address(*v)}" if type(v) is tuple else v for k, v in vars(self).items()
        }
        return json.dumps(given)

    def unauthenticated_sockets(self, *, secret_is_given: bool) -> UnauthenticatedSockets:
        """Decide which sockets serve readers that lack the cluster secret.

        The key `open` decides if it is set. Otherwise the sockets open if the config names an
        endpoint or Dynamo's format and the operator gave no --cluster-secret. Such a config is
        meant for another project's indexer, which cannot authenticate. If the config names only one
        socket's endpoint, the other socket still requires the secret.
        """
        named = UnauthenticatedSockets(bool(self.endpoint), bool(self.replay_endpoint))
        is_implied = not secret_is_given and (any(named) or self.format == "dynamo")
        if not (is_implied if self.open is None else self.open):
            return UnauthenticatedSockets(False, False)
        return named if any(named) else UnauthenticatedSockets(True, True)

    def shifted(self, offset: int) -> Self:
        """Add `offset` to both ports, so that several workers on one host do not collide."""
        live, replay = (
            address and (address[0], address[1] + offset)
            for address in (self.endpoint, self.replay_endpoint)
        )
        return replace(self, endpoint=live, replay_endpoint=replay)
