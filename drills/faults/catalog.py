"""Every drill, and the choice of the workers that it strikes."""

import difflib
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from kvrelay.common.errors import ConfigError
from kvrelay.drills.faults import transfer_drills as transfers
from kvrelay.drills.faults import worker_drills as workers
from kvrelay.drills.faults.context import DrillContext, Json

ANY_ROLE = "any"


@dataclass(frozen=True)
class WorkerFeature:
    """Something that only some workers have."""

    flag: str
    is_on: Callable[[Json], object]


STAGES = WorkerFeature("--pp-size 2 or more", lambda worker: (worker["pp_size"] or 1) > 1)
HISPARSE = WorkerFeature("--enable-hisparse", lambda worker: worker["hisparse"])


@dataclass(frozen=True)
class Drill:
    script: Callable[[DrillContext, list[str]], Awaitable[None]]
    role: str | None  # Of the one worker that it strikes. None strikes all.
    does: str
    lethal: bool = False  # It takes its worker out of service.
    needs_own_cluster: bool = False
    needs_handoff: bool = False
    feature: WorkerFeature | None = None

    @property
    def name(self) -> str:
        return self.script.__name__.replace("_", "-")

    def suits(self, worker: Json) -> bool:
        has_role = self.role in (None, ANY_ROLE, worker["role"])
        return has_role and (not self.feature or bool(self.feature.is_on(worker)))

    def victims(self, cluster: dict[str, Json], targets: Collection[str], force: bool) -> list[str]:
        """Raises if it cannot, or must not, run on these workers."""
        ready = [worker for worker in cluster.values() if worker["state"] == "ready"]
        roles = [worker["role"] for worker in ready]
        fit = [w for w in ready if self.suits(w) and w["id"] in (targets or cluster)]
        if not fit:
            among = " among the targets" if targets else ""
            kind = (
                f"worker with {self.feature.flag}"
                if self.feature
                else f"{self.role or 'such'} worker"
            )
            raise ConfigError(f"there is no {kind} ready{among}")
        if self.needs_handoff and "prefill" not in roles:
            raise ConfigError("there is no prefill worker ready")
        if not (victims := [worker for worker in fit if worker["fault_injection"]]):
            raise ConfigError(f"{fit[0]['id']} was started without --enable-fault-injection")
        for worker in (victims := victims[:1] if self.role else victims):
            if self.lethal and roles.count(worker["role"]) == 1 and not force:
                raise ConfigError(
                    f"{worker['id']} is the last {worker['role']} worker, so this needs --force"
                )
        return [worker["id"] for worker in victims]


DRILLS = {
    drill.name: drill
    for drill in (
        Drill(workers.kill_prefill, "prefill", "kill -9 in the middle of a prompt", lethal=True),
        Drill(workers.kill_decode, "decode", "kill -9 in the middle of streams", lethal=True),
        Drill(workers.kill_during_transfer, "prefill", "kill -9 between two writes", lethal=True),
        Drill(
            transfers.pause_sender,
            "prefill",
            "stop before a write, and wake after its pages are reused",
            lethal=True,
        ),
        Drill(workers.hang_decode, "decode", "stick in a step, behind a live socket", lethal=True),
        Drill(workers.restart_same_address, "prefill", "restart on the same port", lethal=True),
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
        Drill(workers.rolling_restart, None, "drain and restart each worker in turn", lethal=True),
        Drill(workers.lose_node, None, "kill -9 a Ray node and all on it", needs_own_cluster=True),
        Drill(
            workers.kill_stage,
            ANY_ROLE,
            "kill -9 the last pipeline stage",
            lethal=True,
            feature=STAGES,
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
    for name in names:
        if name not in DRILLS:
            close = difflib.get_close_matches(name, DRILLS, 1)
            hint = f"Did you mean {close[0]}?" if close else "See `kvrelay drill --list`."
            raise ConfigError(f"there is no drill {name!r}. {hint}")
    return [DRILLS[name] for name in dict.fromkeys(names)]
