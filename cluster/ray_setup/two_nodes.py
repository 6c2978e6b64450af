"""A private Ray of two nodes on this machine, one of which a drill can lose."""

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
    signals_held_back,
)

# Ray's defaults take 16 s to give a node up.
_HEALTH_CHECKS = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0}


@dataclass(frozen=True)
class SpareNode:
    id: str
    _raylet: psutil.Process

    def kill(self) -> None:
        """All at once, as when a machine loses power."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self._raylet, *self._raylet.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@contextlib.contextmanager
def two_nodes() -> Iterator[tuple[str, SpareNode]]:
    """Yields the address. Enter it on the main thread. It changes our environment, as it must."""
    # Under `ray job submit` these would tie it to the job's own Ray.
    of_the_job = re.compile("RAY_(ADDRESS|JOB|AUTH|RAYLET|USE_TLS|TLS)")
    for name in [name for name in os.environ if of_the_job.match(name)]:
        del os.environ[name]
    with private_home() as home:
        # Ray notes the address in its temporary folder, where a user's own may be noted.
        os.environ["RAY_TMPDIR"] = home
        from ray.cluster_utils import Cluster

        logging.getLogger("ray").setLevel(logging.ERROR)
        before = set(psutil.Process().children(recursive=True))
        node: dict[str, Any] = {
            "num_cpus": 0,
            "num_gpus": None,
            "object_store_memory": OBJECT_STORE_BYTES,
        }
        try:
            with signals_held_back():
                ray = Cluster()
                ray.add_node(include_dashboard=False, _system_config=_HEALTH_CHECKS, **node)
                spare = ray.add_node(**node)
            raylet = psutil.Process(spare.all_processes["raylet"][0].process.pid)
            yield ray.address, SpareNode(spare.node_id, raylet)
        finally:
            end_processes(list(set(psutil.Process().children(recursive=True)) - before))
