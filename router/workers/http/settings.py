"""The router's settings that concern other engines' servers."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.router.workers.http.expected_model import ExpectedModel


@dataclass(frozen=True)
class ServerSettings:
    """What a router gives to all its `HttpWorker`s."""

    model: ExpectedModel
    drain_timeout_s: float
    read_key: Callable[[], str] = field(repr=False)  # Returns "" if the servers need no key.
    has_teams: bool  # Whether the router runs with --api-keys-file.
