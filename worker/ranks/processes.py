"""Starts the followers of a worker that runs without Ray, as child processes.

A *follower* is any rank other than rank 0. Each child runs the worker's own command line again. An
environment variable tells the child that it is a follower, and how to reach rank 0.
"""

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

_JOIN_INFO_VARIABLE = "KVRELAY_JOIN_INFO"


def own_join_info() -> JoinInfo | None:
    """How this process must join its rank 0. None if this process is rank 0 itself."""
    given = os.environ.pop(_JOIN_INFO_VARIABLE, "")
    return JoinInfo(**json.loads(given)) if given else None


def run_follower(plan: WorkerPlan, join_info: JoinInfo) -> NoReturn:
    """Runs this process as a follower until rank 0 has gone.

    Stop signals are ignored and errors are not printed here, because rank 0 drains the worker
    and reports its errors.
    """
    configure_logging(f"kvrelay-{plan.role} rank {join_info.rank}")
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(KvrelayError):
        FollowerRank(plan, join_info, lambda: os._exit(0))
        threading.Event().wait()
    sys.exit(1)


@contextlib.contextmanager
def start_followers(plan: WorkerPlan) -> Iterator[RankGroup]:
    """Starts a process for each follower, and kills them all on exit."""
    gpus, rank_group = _gpus_of_ranks(plan), RankGroup(plan)
    with contextlib.ExitStack() as stack:
        for join_info in rank_group.join_infos:
            environment = os.environ | {_JOIN_INFO_VARIABLE: json.dumps(asdict(join_info))}
            if gpus:
                environment |= dict.fromkeys(_gpu_list_variables(), gpus[join_info.rank])
            command = [sys.executable, *sys.orig_argv[1:]]
            process = stack.enter_context(subprocess.Popen(command, env=environment))
            stack.callback(process.kill)
            watch = rank_group, join_info.rank, process
            threading.Thread(
                target=_watch_for_early_exit, args=watch, name="kv-rank", daemon=True
            ).start()
        yield rank_group


def _watch_for_early_exit(
    rank_group: RankGroup, rank: int, process: "subprocess.Popen[bytes]"
) -> None:
    """Fails the group if a follower exits before all followers have joined.

    A later exit is noticed when the follower's connection to rank 0 closes.
    """
    status = process.wait()
    if not rank_group.ranks:
        rank_group.fail(
            RankLostError(f"rank {rank} ended with status {status} before it had joined")
        )


def _gpus_of_ranks(plan: WorkerPlan) -> list[str]:
    """The visible GPUs, of which rank N gets the Nth. Empty for a single rank, or on a CPU."""
    num_ranks = plan.engine.num_ranks
    if num_ranks == 1 or choose_device(plan.engine.device).type != "cuda":
        return []
    if (count := torch.cuda.device_count()) < num_ranks:
        raise ConfigError(f"--pp-size and --tp-size need {num_ranks} GPUs, but there are {count}")
    visible = next(filter(None, map(os.environ.get, _gpu_list_variables())), None)
    return visible.split(",") if visible else list(map(str, range(count)))


def _gpu_list_variables() -> list[str]:
    """The environment variables that choose a process's GPUs. The first that is set counts."""
    return [*(["HIP_VISIBLE_DEVICES"] if torch.version.hip else []), "CUDA_VISIBLE_DEVICES"]
