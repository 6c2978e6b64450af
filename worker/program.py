"""The command line of a worker that runs without Ray."""

import asyncio
import contextlib
import os
import sys

from kvrelay.common.config.exposure import check_worker
from kvrelay.common.config.flags import (
    FlagParser,
    add_flags,
    add_model_argument,
    read_flags,
    resolve_model_argument,
)
from kvrelay.common.config.settings import (
    AccessSettings,
    ColocatedRanks,
    EngineSettings,
    LatencyTargets,
    ListenSettings,
    ModelSettings,
    ProbeSettings,
    WorkerPlan,
    WorkerSettings,
)
from kvrelay.common.errors import RestartNeededError
from kvrelay.common.program import stop_signals
from kvrelay.common.security.secret_file import machine_secret
from kvrelay.worker.ranks.processes import own_join_info, run_follower, start_followers
from kvrelay.worker.role import Role, role_class_named
from kvrelay.worker.server import WorkerServer

# A worker that restarts itself passes its role on in this variable, since it may have switched.
_ROLE_VARIABLE = "KVRELAY_ROLE_BEFORE_RESTART"


def run_worker(role_class: type[Role]) -> None:
    """Parses the command line, and serves, at first in this role, until a stop signal comes."""
    role = role_class.name
    parser = FlagParser(
        prog=f"kvrelay-{role}", description=f"One {role} worker; --port is for gRPC."
    )
    add_model_argument(parser)
    add_flags(parser, ListenSettings, ModelSettings, EngineSettings, WorkerSettings)
    add_flags(parser, AccessSettings, ProbeSettings, LatencyTargets)
    resolve_model_argument(args := parser.parse_args())
    engine = read_flags(args, EngineSettings)
    plan = WorkerPlan(
        os.environ.get(_ROLE_VARIABLE, role),
        read_flags(args, ModelSettings),
        engine,
        read_flags(args, WorkerSettings),
        read_flags(args, ListenSettings),
        # Without Ray, a worker cannot know what else runs on its host. It leaves cores and memory
        # for one rank of the other role.
        ColocatedRanks(on_host=engine.num_ranks + 1),
        read_flags(args, AccessSettings).with_secret(machine_secret),
        read_flags(args, ProbeSettings),
        targets=read_flags(args, LatencyTargets),
    )
    if join_info := own_join_info():
        run_follower(plan, join_info)
    check_worker(plan)
    with start_followers(plan) as rank_group:
        worker = WorkerServer(plan, role_class_named(plan.role), rank_group, started_as=role)
        with contextlib.suppress(RestartNeededError):
            asyncio.run(_serve(worker))
            return
    # The worker needs a restart. It keeps its port, so that its routers find it again.
    os.environ[_ROLE_VARIABLE] = worker.role_name
    os.execv(sys.executable, [*sys.orig_argv, "--port", str(worker.port)])


async def _serve(worker: WorkerServer) -> None:
    signalled = asyncio.Event()
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    await worker.start()
    ended = asyncio.create_task(worker.wait())
    await asyncio.wait(
        [ended, asyncio.create_task(signalled.wait())], return_when=asyncio.FIRST_COMPLETED
    )
    if signalled.is_set():
        ended.cancel()
        await worker.stop()
    else:
        ended.result()
