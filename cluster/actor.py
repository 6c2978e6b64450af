"""A worker as a Ray actor. Ray starts and stops it; no token or KV byte passes through Ray."""

import asyncio
from dataclasses import replace
from typing import TYPE_CHECKING

from kvrelay.common.errors import ConfigError, KvrelayError, RestartNeededError
from kvrelay.common.network import listen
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
            self._worker = await asyncio.to_thread(_build, _on_a_free_port(plan))
            return await self._worker.start()
        except KvrelayError as error:
            return type(error)(str(error))

    async def wait_for_restart(self) -> str:
        """Returns why, once the worker has drained and wants a new process. Raises on a crash."""
        try:
            await self._worker.wait()
        except RestartNeededError as error:
            return f"it asked for a restart: {error}"
        return "it has stopped"


def _on_a_free_port(plan: WorkerPlan) -> WorkerPlan:
    """A restarted worker asks for its old port, so that other routers find it again."""
    try:
        listen(plan.listen.host, plan.listen.port).close()
    except ConfigError:
        return replace(plan, listen=replace(plan.listen, port=0))
    return plan


def _build(plan: WorkerPlan) -> "Worker":
    # The router's process imports this module to name the class, and must stay free of torch.
    from kvrelay.decode.role import DecodeRole
    from kvrelay.prefill.role import PrefillRole
    from kvrelay.worker.worker import Worker

    return Worker(plan, PrefillRole if plan.role == "prefill" else DecodeRole)
