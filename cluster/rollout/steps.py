"""Decides the next step of a rollout: which worker to start, or which to retire. No I/O.

An *old* worker is one that the rollout must replace, and every other worker is *new*. To *retire* a
worker is to let it finish its streams and then stop it.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kvrelay.common.errors import ConfigError

# Decode comes first: only a decode worker can show that the new model generates tokens, and it
# can serve without a prefill worker.
_ROLES = "decode", "prefill"

# Whether a worker of a role could start: now, or once the worker with the given id has stopped.
HasRoom = Callable[[str, str | None], bool]


@dataclass(frozen=True)
class RolloutWorker:
    """One worker, as `next_step` sees it."""

    id: str
    role: str
    is_old: bool
    is_ready: bool


@dataclass(frozen=True)
class Start:
    role: str


@dataclass(frozen=True)
class Retire:
    worker_id: str


def next_step(
    workers: list[RolloutWorker], wanted: Mapping[str, int], has_room: HasRoom
) -> Start | Retire | None:
    """The next step towards `wanted[role]` new workers and no old ones. None if that is reached.

    No step retires the last ready decode worker. Raises `ConfigError` if no step is possible.
    """
    num_new = Counter(worker.role for worker in workers if not worker.is_old)
    total = Counter(worker.role for worker in workers)
    # The roles that lack new workers. The role that is furthest behind comes first.
    lacking = [role for role in _ROLES if num_new[role] < wanted[role]]
    if not num_new["decode"]:
        lacking = ["decode"]
    lacking.sort(key=lambda role: num_new[role] / wanted[role])
    if not lacking and not any(worker.is_old for worker in workers):
        return None
    candidates = _retirement_order(workers)
    # Two cases need a start before any old worker stops. A role has no new worker, so the other
    # role's new workers cannot hand KV over. Or a retirement has left a role under its wanted size.
    urgent = [role for role in lacking if not num_new[role] or total[role] < wanted[role]]
    if role := next((role for role in urgent if has_room(role, None)), None):
        return Start(role)
    if surplus := [worker for worker in candidates if total[worker.role] > wanted[worker.role]]:
        return Retire(surplus[0].id)
    if role := next((role for role in lacking if has_room(role, None)), None):
        return Start(role)
    # No new worker fits, so retire an old worker whose resources would make room for one.
    for role in lacking:
        # The only decode worker must not stop, so a prefill worker may stop to make room instead.
        stoppable_roles = [role, "prefill"] if role == "decode" else [role]
        for worker in (w for each in stoppable_roles for w in candidates if w.role == each):
            if has_room(role, worker.id):
                return Retire(worker.id)
    if not lacking:
        raise ConfigError("no new decode worker is ready, so the last old one cannot stop")
    raise ConfigError(
        f"there is no room for a new {lacking[0]} worker, and stopping an old worker would either "
        "make none or leave no decode worker. Add a GPU or a node, or run a second decode worker."
    )


def _retirement_order(workers: list[RolloutWorker]) -> list[RolloutWorker]:
    """The old workers that may stop. Workers that are not ready come first, then decode ones."""
    ready_decodes = [worker for worker in workers if worker.role == "decode" and worker.is_ready]
    old = [worker for worker in workers if worker.is_old and [worker] != ready_decodes]
    return sorted(old, key=lambda worker: (worker.is_ready, _ROLES.index(worker.role)))
