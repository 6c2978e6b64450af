"""Starts a private Ray of two nodes on this machine, so that a drill can kill one of them."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil

from kvrelay.cluster.ray_setup.runtime import (
    OBJECT_STORE_BYTES,
    end_processes,
    private_home,
    stop_signals_blocked,
)

# With its defaults, Ray takes 16 s to declare a node dead.
_HEALTH_CHECKS = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0}


@dataclass(frozen=True)
class SpareNode:
    """The Ray node that is not the head, and that the `lose-node` drill kills."""

    id: str
    _raylet: psutil.Process

    def kill(self) -> None:
        """Kill the node's raylet and all its processes at once, as a power cut would."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self._raylet, *self._raylet.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@contextlib.contextmanager
def two_nodes() -> Iterator[tuple[str, SpareNode]]:
    """Run the two nodes for the length of the block. Yields Ray's address and the spare node.

    Enter this on the main thread. It changes this process's environment permanently.
    """
    # Under `ray job submit`, these variables would tie the new Ray to the job's own.
    job_variables = re.compile("RAY_(ADDRESS|JOB|AUTH|RAYLET|USE_TLS|TLS)")
    for name in [name for name in os.environ if job_variables.match(name)]:
        del os.environ[name]
    with private_home() as home:
        # Ray writes its address into its temporary folder. Use a folder of our own, so that the
        # address of a user's own Ray is not overwritten.
        os.environ["RAY_TMPDIR"] = home
        from ray.cluster_utils import Cluster

        logging.getLogger("ray").setLevel(logging.ERROR)
        before = set(psutil.Process().children(recursive=True))
        node_options: dict[str, Any] = {
            "num_cpus": 0,
            "num_gpus": None,
            "object_store_memory": OBJECT_STORE_BYTES,
        }
        try:
            with stop_signals_blocked():
                ray = Cluster()
                ray.add_node(include_dashboard=False, _system_config=_HEALTH_CHECKS, **node_options)
                spare = ray.add_node(**node_options)
            raylet = psutil.Process(spare.all_processes["raylet"][0].process.pid)
            yield ray.address, SpareNode(spare.node_id, raylet)
        finally:
            end_processes(list(set(psutil.Process().children(recursive=True)) - before))
