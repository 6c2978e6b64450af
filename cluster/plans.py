"""Checks the settings with which workers will start against a model, and names the model for Ray.

Nothing here imports Ray, so these checks can run before Ray starts, and in a child process.
"""

from dataclasses import replace

from kvrelay.common.config.exposure import check_worker
from kvrelay.common.config.overlap import should_overlap
from kvrelay.common.config.settings import (
    ClusterSettings,
    EngineSettings,
    ModelSettings,
    WorkerPlan,
)
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.draft import open_draft_model
from kvrelay.common.model.hisparse import resolve_hisparse_config
from kvrelay.common.model.sharding import shard_for_rank
from kvrelay.common.model.source import ModelSource
from kvrelay.storage.registry import check_location


def check_plan(plan: WorkerPlan, source: ModelSource) -> None:
    """Raise now for settings that the worker would refuse only after Ray has started."""
    check_worker(plan)
    check_model_fits(source, plan.role, plan.engine)
    # The result is unused. The call raises if the settings conflict with each other.
    should_overlap(plan.engine, plan.engine.device, prefill_only=plan.role == "prefill")
    if location := plan.engine.storage_cache:
        try:
            check_location(location)
        except ValueError as error:
            raise ConfigError(f"--storage-cache: {error}") from error


def check_model_fits(source: ModelSource, role: str, engine: EngineSettings) -> None:
    """Raise if the model cannot be split among the ranks, or cannot use HiSparse, as asked."""
    shard_for_rank(source.config, engine, 0)
    if role == "decode":
        resolve_hisparse_config(source.config, engine)


def locate_draft_model(
    plan: WorkerPlan, source: ModelSource, cluster: ClusterSettings
) -> WorkerPlan:
    """Check a worker's draft model, and name it so that Ray's processes find it.

    A prefill worker needs its draft model only after a switch to decode.
    """
    draft = open_draft_model(source, plan.engine)
    if draft is None or (cluster.multi_node and draft.commit):  # Each node downloads for itself.
        return plan
    draft.fetch_weights()
    # Ray's processes may have another working folder, and another hub cache.
    return replace(plan, engine=replace(plan.engine, speculative_draft_model_path=str(draft.path)))


def settings_for_actors(
    source: ModelSource, settings: ModelSettings, *, multi_node: bool
) -> ModelSettings:
    """The model settings with which a Ray actor opens the same files as `source`."""
    if multi_node and source.commit:
        # Each node downloads the model for itself. The commit gives every node the same files.
        return replace(settings, revision=source.commit)
    # Name the path: Ray's processes may have another HOME, and so another hub cache.
    return replace(settings, model=str(source.path))
