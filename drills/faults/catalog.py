"""The list of all drills, and the choice of each drill's *victims*.

A drill injects one kind of fault into a running cluster. Its victims are the workers that get the
fault.
"""

import difflib
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from kvrelay.common.errors import ConfigError
from kvrelay.drills.faults import role_drills
from kvrelay.drills.faults import transfer_drills as transfers
from kvrelay.drills.faults import worker_drills as workers
from kvrelay.drills.faults.context import DrillContext, Json
from kvrelay.drills.faults.rollout import scripts as rollouts

ANY_ROLE = "any"


@dataclass(frozen=True)
class WorkerFeature:
    """A feature that a drill needs its victim to have, and the flag that turns it on."""

    flag: str
    is_on: Callable[[Json], object]  # Takes the worker's entry in `GET /cluster`.


PIPELINE_STAGES = WorkerFeature("--pp-size 2 or more", lambda worker: (worker["pp_size"] or 1) > 1)
HISPARSE = WorkerFeature("--enable-hisparse", lambda worker: worker["hisparse"])


@dataclass(frozen=True)
class Drill:
    """One drill: its script, and what it needs of a cluster. It is named after its script."""

    script: Callable[[DrillContext, list[str]], Awaitable[None]]
    role: str | None  # The role of the drill's one victim. With None, all workers are victims.
    description: str
    takes_victim_down: bool = False  # The victim is out of service for a while.
    needs_own_cluster: bool = False  # It runs only on a cluster that `kvrelay drill` has started.
    needs_handoff: bool = False  # It needs a KV transfer, and so a ready prefill worker.
    replaces_model: bool = False  # No drill can follow it on the same cluster.
    feature: WorkerFeature | None = None

    @property
    def name(self) -> str:
        return self.script.__name__.replace("_", "-")

    def applies_to(self, worker: Json) -> bool:
        """Whether a worker has the role and the feature that this drill needs."""
        has_role = self.role in (None, ANY_ROLE, worker["role"])
        return has_role and (not self.feature or bool(self.feature.is_on(worker)))

    def victims(self, cluster: dict[str, Json], targets: Collection[str], force: bool) -> list[str]:
        """Choose the victims' ids. Raise if the drill cannot, or must not, run on this cluster."""
        ready = [worker for worker in cluster.values() if worker["state"] == "ready"]
        roles = [worker["role"] for worker in ready]
        candidates = [w for w in ready if self.applies_to(w) and w["id"] in (targets or cluster)]
        if not candidates:
            among = " among the targets" if targets else ""
            kind = (
                f"worker with {self.feature.flag}"
                if self.feature
                else f"{self.role or 'such'} worker"
            )
            raise ConfigError(f"there is no {kind} ready{among}")
        if self.needs_handoff and "prefill" not in roles:
            raise ConfigError("there is no prefill worker ready")
        if not (victims := [worker for worker in candidates if worker["fault_injection"]]):
            raise ConfigError(f"{candidates[0]['id']} was started without --enable-fault-injection")
        for worker in (victims := victims[:1] if self.role else victims):
            if self.takes_victim_down and roles.count(worker["role"]) == 1 and not force:
                raise ConfigError(
                    f"{worker['id']} is the last {worker['role']} worker, so this needs --force"
                )
        return [worker["id"] for worker in victims]


DRILLS = {
    drill.name: drill
    for drill in (
        Drill(
            workers.kill_prefill,
            "prefill",
            "kill -9 in the middle of a prompt",
            takes_victim_down=True,
        ),
        Drill(
            workers.kill_decode,
            "decode",
            "kill -9 in the middle of streams",
            takes_victim_down=True,
        ),
        Drill(
            workers.kill_during_transfer,
            "prefill",
            "kill -9 between two writes",
            takes_victim_down=True,
        ),
        Drill(
            transfers.pause_sender,
            "prefill",
            "stop before a write, and wake after its pages are reused",
            takes_victim_down=True,
        ),
        Drill(
            workers.hang_decode,
            "decode",
            "stick in a step, behind a live socket",
            takes_victim_down=True,
        ),
        Drill(
            workers.restart_same_address,
            "prefill",
            "restart on the same port",
            takes_victim_down=True,
        ),
        Drill(transfers.fail_transfer, "prefill", "fail two writes"),
        Drill(transfers.delay_transfer, "prefill", "delay two writes by a second"),
        Drill(transfers.corrupt_transfer, "decode", "flip a bit in two chunks", needs_handoff=True),
        Drill(workers.lose_events, "prefill", "drop KV events, then the replay buffer too"),
        Drill(
            workers.restart_router,
            "decode",
            "kill -9 a router, and start it again",
            needs_own_cluster=True,
        ),
        Drill(workers.cancel_storm, "decode", "48 clients leave, at every stage"),
        Drill(
            workers.memory_pressure,
            "decode",
            "take away its pool and cache, but for two requests' worth",
        ),
        Drill(
            workers.rolling_restart,
            None,
            "drain and restart each worker in turn",
            takes_victim_down=True,
        ),
        Drill(
            role_drills.switch_roles,
            "decode",
            "swap its role with a prefill worker's, and back",
            needs_handoff=True,
        ),
        Drill(workers.lose_node, None, "kill -9 a Ray node and all on it", needs_own_cluster=True),
        Drill(
            rollouts.broken_rollout,
            None,
            "roll out a truncated checkpoint, then one with NaN",
            needs_own_cluster=True,
        ),
        Drill(
            rollouts.rollout,
            None,
            "roll out other weights",
            needs_own_cluster=True,
            replaces_model=True,
        ),
        Drill(
            workers.kill_stage,
            ANY_ROLE,
            "kill -9 the last pipeline stage",
            takes_victim_down=True,
            feature=PIPELINE_STAGES,
        ),
        Drill(
            workers.hisparse_pressure,
            "decode",
            "take away its host pool, then its device pool",
            feature=HISPARSE,
        ),
    )
}


def select_drills(names: list[str]) -> list[Drill]:
    """Look drills up by name, dropping repeats. Raise on an unknown name."""
    for name in names:
        if name not in DRILLS:
            close = difflib.get_close_matches(name, DRILLS, 1)
            hint = f"Did you mean {close[0]}?" if close else "See `kvrelay drill --list`."
            raise ConfigError(f"there is no drill {name!r}. {hint}")
    return [DRILLS[name] for name in dict.fromkeys(names)]
