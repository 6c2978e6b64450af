"""The Ray actor that runs one rank of a worker.

The router's process imports this module to name the class, and must not load torch. So the worker's
modules are imported inside the methods.
"""

import asyncio
import importlib
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import ray

from kvrelay.common.config.settings import WorkerPlan
from kvrelay.common.errors import ConfigError, KvrelayError, RestartNeededError
from kvrelay.common.net.addresses import listen
from kvrelay.common.program import configure_logging

if TYPE_CHECKING:
    from kvrelay.worker.ranks.group import RankGroup
    from kvrelay.worker.server import WorkerServer


class RankActor:
    """One rank's process. `WorkerActors` calls its methods to start the worker.

    On rank 0 the calls are `open_rank_group` and then `start`. On the other ranks they are
    `prepare` and then `follow`. The methods return a `KvrelayError` instead of raising it, because
    Ray would log the traceback.
    """

    def __init__(self, name: str) -> None:
        configure_logging(name)

    async def open_rank_group(self, plan: WorkerPlan) -> list[dict[str, Any]] | KvrelayError:
        """On rank 0: listen for the other ranks, and return what each needs in order to join."""
        from kvrelay.worker.ranks.group import RankGroup

        try:
            self._rank_group = RankGroup(_on_this_node(plan))
        except KvrelayError as error:
            return type(error)(str(error))
        return [asdict(join_info) for join_info in self._rank_group.join_infos]

    async def start(self, plan: WorkerPlan) -> str | KvrelayError:
        """On rank 0: load the model and start serving. Return the worker's gRPC address."""
        try:
            self._worker = await asyncio.to_thread(
                _build_server, _on_this_node(plan), self._rank_group
            )
            return await self._worker.start()
        except KvrelayError as error:
            return type(error)(str(error))

    async def prepare(self) -> None:
        """On the other ranks: import torch now, at the same time as rank 0."""
        importlib.import_module("kvrelay.worker.ranks.follower")

    async def follow(self, plan: WorkerPlan, join_info: dict[str, Any]) -> KvrelayError | None:
        """On the other ranks: join rank 0, and load this rank's part of the model."""
        from kvrelay.worker.ranks.follower import FollowerRank
        from kvrelay.worker.ranks.link import JoinInfo

        # Do nothing when rank 0 is lost: the worker's supervisor then kills this actor too.
        arguments = _on_this_node(plan), JoinInfo(**join_info), lambda: None
        try:
            self._follower = await asyncio.to_thread(FollowerRank, *arguments)
        except KvrelayError as error:
            return type(error)(str(error))
        return None

    async def wait_for_restart(self) -> str:
        """On rank 0: wait until the worker ends, and return the reason. Raises on a crash."""
        try:
            await self._worker.wait()
        except RestartNeededError as error:
            return f"it asked for a restart: {error}"
        return "it has stopped"


def _on_this_node(plan: WorkerPlan) -> WorkerPlan:
    """Fill in this node's address, and fall back to a free port if the plan's is taken.

    A restarted worker's plan has its old port, so that routers find the worker at the same address.
    """
    host = plan.listen.host or ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    port = plan.listen.port
    try:
        # Raises if the port is taken.
        listen(host, port).close()
    except ConfigError:
        port = 0
    return replace(plan, listen=replace(plan.listen, host=host, port=port))


def _build_server(plan: WorkerPlan, rank_group: "RankGroup") -> "WorkerServer":
    from kvrelay.decode.role import DecodeRole
    from kvrelay.prefill.role import PrefillRole
    from kvrelay.worker.server import WorkerServer

    return WorkerServer(plan, PrefillRole if plan.role == "prefill" else DecodeRole, rank_group)
