"""What a worker needs from its role. A role does no I/O, so tests can drive it step by step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kvrelay.common.config.settings import WorkerSettings
from kvrelay.common.errors import KvrelayError
from kvrelay.engine.engine import Engine
from kvrelay.proto.worker_pb2 import Job, Update
from kvrelay.transfer.manager import KVTransferManager

# After an update with a finish reason, or an error, the job is over.
ReportCallback = Callable[[Update | KvrelayError], None]


@dataclass(frozen=True, eq=False)
class JobCall:
    """A job, and the way back to whoever sent it."""

    job: Job
    report: ReportCallback


class Role(Protocol):
    def __len__(self) -> int:
        """The calls in hand."""

    def submit(self, call: JobCall) -> None:
        """Its first report accepts the job. Or it raises the `KvrelayError` that says why not."""

    def cancel(self, call: JobCall) -> None:
        """Frees all that the call holds. It may be over already."""

    def step(self) -> bool:
        """False if nothing can happen until a call, a message or a deadline comes."""


RoleFactory = Callable[[Engine, KVTransferManager, WorkerSettings], Role]
