"""Plans the clusters that `kvrelay drill` starts for itself.

The first cluster is the one that the flags describe. If some drills need a feature that it lacks,
such as pipeline stages or HiSparse, a second and smaller cluster has those features.
"""

import contextlib
from dataclasses import dataclass, replace

from kvrelay.common.config.flags import flag_for
from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.hisparse import resolve_hisparse_config
from kvrelay.common.model.sharding import shard_for_rank
from kvrelay.drills.faults.catalog import DRILLS, HISPARSE, PIPELINE_STAGES, Drill, WorkerFeature
from kvrelay.drills.faults.context import Json
from kvrelay.drills.faults.plan import DrillPlan

Roles = dict[str, tuple[int, EngineSettings]]  # Each role's number of workers, and their settings.


@dataclass(frozen=True)
class DrillCluster:
    """One cluster to start, and the drills to run on it."""

    plan: DrillPlan
    # The entries that `GET /cluster` will have, with only the keys by which a drill chooses the
    # workers to inject faults into.
    workers: dict[str, Json]
    flags: list[str]


def plan_clusters(plan: DrillPlan, config: ModelConfig, roles: Roles) -> list[DrillCluster]:
    """Return the one or two clusters that the plan's drills need.

    A drill that needs a feature which this model cannot have is left out. If the user named that
    drill, this raises instead.
    """
    first = _describe_cluster(plan, roles, {})
    workers = first.workers.values()
    wanted = plan.named or ([] if plan.targets else DRILLS.values())
    lacking = [d for d in wanted if d.feature and not any(map(d.applies_to, workers))]
    if plan.soak_s or not lacking:
        return [first]
    count, decode = roles["decode"]
    possible: list[Drill] = []
    changes: dict[str, object] = {}
    for drill in lacking:
        assert drill.feature
        with contextlib.suppress(*([] if plan.named else [ConfigError])):
            changes |= _settings_for(drill.feature, config, decode)
            possible.append(drill)
    smaller_roles = {
        "prefill": (min(roles["prefill"][0], 1), roles["prefill"][1]),
        "decode": (min(count, 2), replace(decode, **changes)),  # type: ignore[arg-type]
    }
    rest = [drill for drill in plan.named if drill not in lacking]
    clusters = [replace(first, plan=replace(plan, named=rest))] if rest or not plan.named else []
    return (
        [*clusters, _describe_cluster(replace(plan, named=possible), smaller_roles, changes)]
        if possible
        else clusters
    )


def _settings_for(
    feature: WorkerFeature, config: ModelConfig, decode: EngineSettings
) -> dict[str, object]:
    """The changes to decode's settings that turn `feature` on. Raises if the model cannot."""
    if feature is PIPELINE_STAGES:
        # Raises if the model cannot be split.
        shard_for_rank(config, replace(decode, pp_size=2), 0)
        return {"pp_size": 2}
    assert feature is HISPARSE
    # With these sizes, a drill's requests are longer than the `top_k` tokens that HiSparse selects,
    # and their hot buffers (the KV that stays on the device) keep growing while they decode.
    top_k = config.latent.index_topk if config.latent else max(128, 4 * decode.page_size)
    sizes = {"hisparse_top_k": top_k, "hisparse_device_buffer_size": max(top_k, 512)}
    changes: dict[str, object] = {"enable_hisparse": True, **sizes}
    # Raises if the model cannot use HiSparse with these sizes.
    resolve_hisparse_config(config, replace(decode, **changes))  # type: ignore[arg-type]
    return changes


def _describe_cluster(plan: DrillPlan, roles: Roles, changes: dict[str, object]) -> DrillCluster:
    workers = {
        f"{role}-{number}": {
            "id": f"{role}-{number}",
            "role": role,
            "state": "ready",
            "fault_injection": True,
            "pp_size": settings.pp_size,
            "hisparse": settings.enable_hisparse and role == "decode",
        }
        for role, (count, settings) in roles.items()
        for number in range(count)
    }
    flags = [f"--{role}={count}" for role, (count, _) in roles.items()]
    flags += [flag_for(f"decode_{name}", value) for name, value in changes.items()]
    return DrillCluster(plan, workers, flags)
