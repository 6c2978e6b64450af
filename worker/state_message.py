"""Converts the protobuf `State` message to the plain `WorkerState`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from google.protobuf.message import Message

from kvrelay.common.pacing import WorkerPacing
from kvrelay.common.step_costs import StepCosts
from kvrelay.common.worker_state import (
    HiSparseUsage,
    KVEventEndpoints,
    PoolUsage,
    WorkerState,
    WorkerTotals,
)
from kvrelay.proto.worker_pb2 import State


def state_from_message(message: State) -> WorkerState:
    spec, has = message.peer.spec, message.HasField
    return WorkerState(
        role=message.role,
        started_as=message.started_as,
        incarnation=message.peer.incarnation,
        version=message.version,
        pids=tuple(message.pids),
        device=message.device,
        kernels=message.kernels,
        pp_size=message.pp_size,
        tp_size=message.tp_size,
        model_fingerprint=spec.model,
        weights_revision=spec.weights_revision,
        quantization=spec.quantization,
        dtype=spec.dtype,
        kv_dtypes=tuple(group.dtype for group in spec.groups),
        page_size=spec.page_size,
        vocabulary_digest=message.vocabulary,
        local_prefill_tokens=message.local_prefill_tokens,
        accepts_faults=bool(message.wake_up_port),
        handoff_peer=message.peer.SerializeToString(),
        draining=message.draining,
        overdue_s=message.overdue_s,
        last_error=message.last_error,
        warning=message.warning,
        faults_fired=dict(message.faults_fired),
        running=message.running,
        waiting=message.waiting,
        rooms=message.rooms,
        other_load_tokens=message.other_load_tokens,
        totals=WorkerTotals(**_fields(message.totals)),
        pacing=replace(
            WorkerPacing(**_fields(message.pacing)),
            costs=StepCosts(**_fields(message.pacing.costs)),
        ),
        rss_bytes=message.rss_bytes,
        pages=PoolUsage(**_fields(message.pages)),
        other_pages={
            name: PoolUsage(**_fields(pages)) for name, pages in message.other_pages.items()
        },
        hisparse=HiSparseUsage(**_fields(message.hisparse)) if has("hisparse") else None,
        quarantine_s=message.quarantine_s,
        pending_writes=message.pending_writes,
        kv_events=KVEventEndpoints(**_fields(message.events)) if has("events") else None,
        next_event=message.next_event,
    )


def _fields(message: Message) -> dict[str, Any]:
    """The fields that are set in a flat message, with its maps as dicts."""
    return {
        field.name: dict(value) if isinstance(value, Mapping) else value
        for field, value in message.ListFields()
    }
