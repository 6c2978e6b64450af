"""The followers of a worker that runs without Ray: the same command again, once for each rank."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict
from typing import NoReturn

import torch

from kvrelay.common.config.settings import WorkerPlan
from kvrelay.common.errors import ConfigError, KvrelayError, RankLostError
from kvrelay.common.program import configure_logging, stop_signals
from kvrelay.engine.device.devices import choose_device
from kvrelay.worker.ranks.follower import FollowerRank
from kvrelay.worker.ranks.group import RankGroup
from kvrelay.worker.ranks.link import JoinInfo

_INVITATION = "KVRELAY_INVITATION"


def own_invitation() -> JoinInfo | None:
    """If this process is a follower."""
    return JoinInfo(**json.loads(given)) if (given := os.environ.pop(_INVITATION, "")) else None


def follow(plan: WorkerPlan, invitation: JoinInfo) -> NoReturn:
    """Until the first rank has gone, which is also the one to report errors and to drain."""
    configure_logging(f"kvrelay-{plan.role} rank {invitation.rank}")
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(KvrelayError):
        FollowerRank(plan, invitation, lambda: os._exit(0))
        threading.Event().wait()
    sys.exit(1)


@contextlib.contextmanager
def followers(plan: WorkerPlan) -> Iterator[RankGroup]:
    gpus, rank_group = _gpus_of_ranks(plan), RankGroup(plan)
    with contextlib.ExitStack() as stack:
        for invitation in rank_group.invitations:
            environment = os.environ | {_INVITATION: json.dumps(asdict(invitation))}
            if gpus:
                environment["CUDA_VISIBLE_DEVICES"] = gpus[invitation.rank]
            command = [sys.executable, *sys.orig_argv[1:]]
            process = stack.enter_context(subprocess.Popen(command, env=environment))
            stack.callback(process.kill)
            watch = rank_group, invitation.rank, process
            threading.Thread(target=_watch, args=watch, name="kv-rank", daemon=True).start()
        yield rank_group


def _watch(rank_group: RankGroup, rank: int, process: "subprocess.Popen[bytes]") -> None:
    """Once they have joined, their links say more."""
    status = process.wait()
    if not rank_group.ranks:
        rank_group.lose(
            RankLostError(f"rank {rank} ended with status {status} before it had joined")
        )


def _gpus_of_ranks(plan: WorkerPlan) -> list[str]:
    """NCCL needs one for each. The first rank takes the first that it sees."""
    num_ranks = plan.engine.num_ranks
    if num_ranks == 1 or choose_device(plan.engine.device).type != "cuda":
        return []
    if (count := torch.cuda.device_count()) < num_ranks:
        raise ConfigError(f"--pp-size and --tp-size need {num_ranks} GPUs, but there are {count}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",") if visible else list(map(str, range(count)))
