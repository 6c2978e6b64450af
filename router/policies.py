"""How a worker is picked from those that could take a job."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Protocol

from kvrelay.proto.worker_pb2 import Job
from kvrelay.router.client import WorkerClient


class Policy(Protocol):
    def pick(self, candidates: Sequence[WorkerClient], job: Job) -> WorkerClient:
        """`candidates` are of one role, and there is at least one."""


class RoundRobin:
    """Takes whoever has waited longest, which stays fair as the candidates change."""

    def __init__(self) -> None:
        self._turns = count()
        self._last_turn: dict[str, int] = {}

    def pick(self, candidates: Sequence[WorkerClient], job: Job) -> WorkerClient:
        worker = min(candidates, key=lambda candidate: self._last_turn.get(candidate.id, -1))
        self._last_turn[worker.id] = next(self._turns)
        return worker


POLICIES: dict[str, Callable[[], Policy]] = {"round_robin": RoundRobin}
