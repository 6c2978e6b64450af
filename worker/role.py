"""The contract between a worker and its role, which is prefill or decode.

The worker owns what is slow to build: the weights, the KV pools, the prefix cache and the transfer
backends. A role is a light object on top of those, and holds only the state of its own requests.
A role does no I/O of its own and takes its clock as an argument, so tests drive it step by step.

A *job* is one choice of an API request, as the router sends it to a worker.
"""

import importlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kvrelay.common.config.settings import WorkerSettings
from kvrelay.common.errors import KvrelayError
from kvrelay.engine.engine import Engine
from kvrelay.proto.worker_pb2 import Job, Update
from kvrelay.transfer.manager import KVTransferManager

# Sends an update or an error to the router. A job ends with an error or with its last update.
ReportCallback = Callable[[Update | KvrelayError], None]


def is_last_update(update: Update) -> bool:
    """Whether the update completes its job, in either role."""
    return bool(update.tokens.finish_reason) or update.HasField("kv_sent")


@dataclass(frozen=True, eq=False)
class JobCall:
    """A router's `Run` call: the job, and the callback that streams reports back to the router."""

    job: Job
    report: ReportCallback


@dataclass(frozen=True)
class WorkerResources:
    """What a worker owns, and lends to its role."""

    engine: Engine  # The weights, the KV pools, the prefix cache and the scheduler.
    transfer_manager: KVTransferManager
    settings: WorkerSettings
    clock: Callable[[], float] = time.monotonic


class Role(Protocol):
    """What a worker does with its jobs. Only the worker's loop thread calls a role."""

    name: str  # "prefill" or "decode". Routers read it from the worker's state.

    def __init__(self, resources: WorkerResources) -> None: ...

    def __len__(self) -> int:
        """The number of jobs that have been submitted and have not ended."""

    def submit(self, call: JobCall) -> None:
        """Takes a job, or raises the `KvrelayError` that says why not.

        The job's first update, which may come in a later step, says that it is accepted.
        """

    def cancel(self, call: JobCall) -> None:
        """Frees everything that the job holds. Does nothing if the job has ended already."""

    def step(self) -> bool:
        """Does one round of work, and returns whether there was anything to do.

        After False, the worker's loop may sleep until a job or a message arrives, or a deadline is
        due.
        """


def role_class_named(name: str) -> type[Role]:
    """`PrefillRole` or `DecodeRole`. Both import this folder, so they are looked up by name."""
    module = importlib.import_module(f"kvrelay.{name}.role")
    role_class: type[Role] = getattr(module, f"{name.capitalize()}Role")
    return role_class
