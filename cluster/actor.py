"""A worker as a Ray actor. Ray starts and stops it; no token or KV byte passes through Ray."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from kvrelay.common.errors import KvrelayError, RestartNeededError
from kvrelay.common.program import configure_logging
from kvrelay.common.settings import WorkerPlan

if TYPE_CHECKING:
    from kvrelay.worker.worker import Worker


class WorkerActor:
    def __init__(self, worker_id: str) -> None:
        configure_logging(worker_id)

    async def start(self, plan: WorkerPlan) -> str | KvrelayError:
        """The worker's address. An error is returned, since Ray would log a raised one whole."""
        try:
            self._worker = await asyncio.to_thread(_build, plan)
            return await self._worker.start()
        except KvrelayError as error:
            return type(error)(str(error))

    async def wait_for_restart(self) -> None:
        """Returns once the worker has drained and wants a new process. Raises if it crashed."""
        with contextlib.suppress(RestartNeededError):
            await self._worker.wait()


def _build(plan: WorkerPlan) -> "Worker":
    # The router's process imports this module to name the class, and must stay free of torch.
    from kvrelay.decode.role import DecodeRole
    from kvrelay.prefill.role import PrefillRole
    from kvrelay.worker.worker import Worker

    return Worker(plan, PrefillRole if plan.role == "prefill" else DecodeRole)
