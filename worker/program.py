"""The command line of a worker that runs without Ray."""

import asyncio
import contextlib
import os
import sys

from kvrelay.common.errors import RestartNeededError
from kvrelay.common.exposure import check_worker
from kvrelay.common.flags import (
    Parser,
    add_flags,
    add_model_argument,
    read_flags,
    settle_model_argument,
)
from kvrelay.common.program import stop_signals
from kvrelay.common.secret_file import machine_secret
from kvrelay.common.settings import (
    AccessSettings,
    EngineSettings,
    ListenSettings,
    ModelSettings,
    Neighbours,
    ProbeSettings,
    WorkerPlan,
    WorkerSettings,
)
from kvrelay.worker.processes import follow, followers, own_invitation
from kvrelay.worker.role import RoleFactory
from kvrelay.worker.worker import Worker


def run_worker(role: str, make_role: RoleFactory) -> None:
    parser = Parser(prog=f"kvrelay-{role}", description=f"One {role} worker; --port is for gRPC.")
    add_model_argument(parser)
    add_flags(parser, ListenSettings, ModelSettings, EngineSettings, WorkerSettings)
    add_flags(parser, AccessSettings, ProbeSettings)
    settle_model_argument(args := parser.parse_args())
    engine = read_flags(args, EngineSettings)
    plan = WorkerPlan(
        role,
        read_flags(args, ModelSettings),
        engine,
        read_flags(args, WorkerSettings),
        read_flags(args, ListenSettings),
        # It cannot know, so it leaves room for one rank of the other role.
        Neighbours(on_host=engine.num_ranks + 1),
        read_flags(args, AccessSettings).with_secret(machine_secret),
        read_flags(args, ProbeSettings),
    )
    if invitation := own_invitation():
        follow(plan, invitation)
    check_worker(plan)
    with followers(plan) as team:
        worker = Worker(plan, make_role, team)
        with contextlib.suppress(RestartNeededError):
            asyncio.run(_serve(worker))
            return
    # The same command and port, so that its routers find it again.
    os.execv(sys.executable, [*sys.orig_argv, "--port", str(worker.port)])


async def _serve(worker: Worker) -> None:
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
