"""Switches a live worker between prefill and decode, in the same process.

The weights, the KV pools, the prefix cache and its KV events all stay. A switch has two stages:

1. While the worker serves in its old role, every rank starts the new role's transfer backends, and
   rank 0 loads the `DecodeParts`, such as the output head. Every step that can fail is in this
   stage, so a failed switch leaves the worker in its old role.
2. The worker *hands back* its jobs: it returns them to their routers, which continue them on other
   workers. It then takes the new role.
"""

import asyncio
import logging
from dataclasses import replace
from functools import partial

from kvrelay.common.config.settings import WorkerPlan
from kvrelay.common.errors import InvalidRequestError, KvrelayError
from kvrelay.engine.decode_parts import DecodeParts
from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.proto.worker_pb2 import RoleRequest
from kvrelay.worker.calls import OpenCalls
from kvrelay.worker.core import WorkerCore
from kvrelay.worker.ranks.group import RankGroup
from kvrelay.worker.ranks.rank import WorkerRank
from kvrelay.worker.role import Role, WorkerResources, role_class_named

logger = logging.getLogger(__name__)

_BACKENDS_TIMEOUT_S = 60
_MAX_LOAD_S = 300  # A worker that loads its decode parts for longer than this counts as hung.


class RoleSwitcher:
    """Serves the gRPC call `SwitchRole`, on the asyncio thread."""

    def __init__(
        self,
        plan: WorkerPlan,
        rank: WorkerRank,
        rank_group: RankGroup,
        resources: WorkerResources,
        decode_parts: DecodeParts,
        core: WorkerCore,
        calls: OpenCalls,
    ) -> None:
        self._plan = plan
        self._rank = rank
        self._rank_group = rank_group
        self._resources = resources
        self._decode_parts = decode_parts
        self._core = core
        self._calls = calls
        # The digest of the tokenizer's vocabulary. The first switch to decode computes it.
        self._vocabulary: str | None = None
        # The latest switch, with its role. A caller that stops waiting does not interrupt it.
        self._latest: tuple[str, asyncio.Task[None]] | None = None

    async def switch(self, request: RoleRequest) -> None:
        """Returns once the worker has the role. Raises `InvalidRequestError` to refuse."""
        self._core.check_incarnation(request.incarnation)
        if request.role not in ("prefill", "decode"):
            raise InvalidRequestError(f"a role is prefill or decode, not {request.role[:50]!r}")
        if not self._latest or self._latest[1].done():
            self._latest = request.role, asyncio.create_task(self._switch(request))
        role, switching = self._latest
        if role != request.role:
            raise InvalidRequestError(f"it is still switching to {role}. Try again after that.")
        await asyncio.shield(switching)

    async def _switch(self, request: RoleRequest) -> None:
        if (role := request.role) == self._core.role_name:
            return
        try:
            self._check_allowed()
            role_class = await asyncio.to_thread(role_class_named, role)
            vocabulary = (
                await self._check_vocabulary(request.vocabulary) if role == "decode" else ""
            )
            peers = await self._start_backends(role)
            if role == "decode" and not self._decode_parts.are_loaded:
                files = await asyncio.to_thread(self._decode_parts.open_files)
                load = partial(self._decode_parts.load, files)
                await asyncio.wrap_future(self._core.load_between_steps(load, _MAX_LOAD_S))
            self._check_allowed()  # A stop signal may have come meanwhile.
        except Exception as error:  # Running out of memory raises each library's own type.
            is_expected = isinstance(error, KvrelayError)
            cause = str(error) if is_expected else f"{type(error).__name__}: {error}"
            logger.warning("cannot switch to %s: %s", role, cause, exc_info=not is_expected)
            raise InvalidRequestError(f"cannot switch to {role}: {cause}") from error
        make_role = partial(self._make_role, role_class, peers)
        await asyncio.wrap_future(self._core.switch_role(make_role, vocabulary))
        logger.info("switched to the %s role", role)

    def _check_allowed(self) -> None:
        if self._calls.shutting_down:
            raise InvalidRequestError("the worker is shutting down")
        if self._plan.engine.enable_hisparse:
            raise InvalidRequestError(
                "it was started with --enable-hisparse, under which only a decode worker keeps its "
                "prefix cache in host memory. Start a new worker in that role instead."
            )

    async def _check_vocabulary(self, expected: str) -> str:
        """Returns the digest of the worker's vocabulary. Raises if the router's digest differs."""
        if self._vocabulary is None:
            self._vocabulary = await asyncio.to_thread(lambda: self._rank.source.vocabulary_digest)
        if self._vocabulary not in ("", expected):
            raise InvalidRequestError(
                f"its tokenizer.json has the vocabulary {self._vocabulary}, but the router's has "
                f"{expected}. Start both from the same files."
            )
        return self._vocabulary

    async def _start_backends(self, role: str) -> list[Peer]:
        """Starts every rank's transfer backends for `role`, and returns each rank's `Peer`."""
        followers = [asyncio.wrap_future(rank.start_role(role)) for rank in self._rank_group.ranks]
        starts = asyncio.gather(
            asyncio.to_thread(self._rank.transport.start_role, role), *followers
        )
        try:
            return await asyncio.wait_for(starts, _BACKENDS_TIMEOUT_S)
        except TimeoutError:
            raise KvrelayError(f"the backends did not start in {_BACKENDS_TIMEOUT_S} s") from None

    def _make_role(self, role_class: type[Role], peers: list[Peer]) -> Role:
        """Builds the new role, on the engine loop's thread, once no job or transfer is left."""
        resources, prefill_only = self._resources, role_class.name == "prefill"
        resources.transfer_manager.set_peers(peers)
        engine = self._decode_parts.adapt(resources.engine, prefill_only=prefill_only)
        return role_class(replace(resources, engine=engine))
