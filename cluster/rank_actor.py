"""A rank as a Ray actor. Ray starts and stops it; no token or KV byte passes through Ray.

The router's process imports this module to name the class, and must stay free of torch.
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
    """The first rank gets `invite` and then `start`. The others get `prepare` and `follow`.

    An error is returned, since Ray would log a raised one whole.
    """

    def __init__(self, name: str) -> None:
        configure_logging(name)

    async def invite(self, plan: WorkerPlan) -> list[dict[str, Any]] | KvrelayError:
        from kvrelay.worker.ranks.group import RankGroup

        try:
            self._rank_group = RankGroup(_on_this_node(plan))
        except KvrelayError as error:
            return type(error)(str(error))
        return [asdict(invitation) for invitation in self._rank_group.invitations]

    async def start(self, plan: WorkerPlan) -> str | KvrelayError:
        """The worker's address."""
        try:
            self._worker = await asyncio.to_thread(_build, _on_this_node(plan), self._rank_group)
            return await self._worker.start()
        except KvrelayError as error:
            return type(error)(str(error))

    async def prepare(self) -> None:
        """Imports torch while the first rank does."""
        importlib.import_module("kvrelay.worker.ranks.follower")

    async def follow(self, plan: WorkerPlan, invitation: dict[str, Any]) -> KvrelayError | None:
        from kvrelay.worker.ranks.follower import FollowerRank
        from kvrelay.worker.ranks.link import JoinInfo

        # When the first rank ends, its slot ends this actor too.
        arguments = _on_this_node(plan), JoinInfo(**invitation), lambda: None
        try:
            self._follower = await asyncio.to_thread(FollowerRank, *arguments)
        except KvrelayError as error:
            return type(error)(str(error))
        return None

    async def wait_for_restart(self) -> str:
        """Returns why, once the worker wants new processes. Raises on a crash."""
        try:
            await self._worker.wait()
        except RestartNeededError as error:
            return f"it asked for a restart: {error}"
        return "it has stopped"


def _on_this_node(plan: WorkerPlan) -> WorkerPlan:
    """A restarted worker asks for its old port, so that other routers find it again."""
    host = plan.listen.host or ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    port = plan.listen.port
    try:
        listen(host, port).close()
    except ConfigError:
        port = 0
    return replace(plan, listen=replace(plan.listen, host=host, port=port))


def _build(plan: WorkerPlan, rank_group: "RankGroup") -> "WorkerServer":
    from kvrelay.decode.role import DecodeRole
    from kvrelay.prefill.role import PrefillRole
    from kvrelay.worker.server import WorkerServer

    return WorkerServer(plan, PrefillRole if plan.role == "prefill" else DecodeRole, rank_group)
