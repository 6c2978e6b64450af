"""A worker's entry in `GET /cluster`. common/worker_state.py explains most of its fields."""

from dataclasses import asdict
from typing import Any

from kvrelay.cache.events import Medium
from kvrelay.common.net.addresses import split_address
from kvrelay.common.worker_state import KVEventEndpoints, WorkerState
from kvrelay.router.workers.handle import WorkerHandle

TIER_NAMES = dict(zip(Medium, ("device", "host", "disk", "external"), strict=True))


def describe_worker(worker: WorkerHandle) -> dict[str, Any]:
    state, load, sequencer = worker.state, worker.load, worker.cache_follower.sequencer
    return {
        "id": worker.id,
        "role": worker.role,
        "state": worker.status,
        "host": _host(worker),
        "address": worker.address,
        "node": worker.node,
        "pids": list(state.pids),
        "pp_size": state.pp_size or None,
        "tp_size": state.tp_size or None,
        "incarnation": state.incarnation or None,
        "engine": state.engine if worker.has_joined else None,
        "version": state.version or None,
        "device": state.device or None,
        "kernels": state.kernels or None,
        "weights_revision": state.weights_revision or None,
        "dtype": state.dtype or None,
        "quantization": state.quantization or None,
        "kv_cache_dtype": _kv_cache_dtype(state),
        "page_size": state.page_size or None,
        "restarts": worker.num_restarts,
        "last_error": _last_error(worker),
        "warning": state.warning or None,
        "fault_injection": state.accepts_faults,
        "faults_fired": dict(state.faults_fired),
        "rss_bytes": state.rss_bytes,
        "running": state.running,
        "waiting": state.waiting,
        "rooms": state.rooms,
        "oldest_quarantine_s": state.quarantine_s,
        "load": {
            "requests": load.num_requests,
            "tokens": load.own_tokens,
            "other_routers_tokens": load.other_tokens,
        },
        "kv_events": _describe_endpoints(state.kv_events) if state.kv_events else None,
        "index": {
            "pages": {
                TIER_NAMES[tier]: len(pages) for tier, pages in load.index.tiers.items() if pages
            },
            "source": worker.cache_follower.source,
            "expected_pages": load.index.num_expected,
            "in_sync": not sequencer.is_behind,
            "replays": sequencer.num_replays,
            "snapshots": sequencer.num_snapshots,
        },
        "pages": asdict(state.pages),
        "other_pages": {name: asdict(pages) for name, pages in sorted(state.other_pages.items())},
        "pending_writes": state.pending_writes,
        "hisparse": asdict(state.hisparse) if state.hisparse else None,
        "totals": asdict(state.totals),
        "pacing": asdict(state.pacing),
    }


def summarize_worker(worker: WorkerHandle) -> dict[str, Any]:
    """The part of `describe_worker` that the status page shows, which is much cheaper to build."""
    state = worker.state
    return {
        "id": worker.id,
        "role": worker.role,
        "state": worker.status,
        "address": worker.address,
        "engine": state.engine if worker.has_joined else None,
        "weights_revision": state.weights_revision or None,
        "restarts": worker.num_restarts,
        "last_error": _last_error(worker),
        "warning": state.warning or None,
        "running": state.running,
        "waiting": state.waiting,
        "pages": vars(state.pages),
    }


def _host(worker: WorkerHandle) -> str | None:
    if worker.server_url:
        return worker.server_url.host
    return split_address(worker.address)[0] if worker.address else None


def _last_error(worker: WorkerHandle) -> str | None:
    return worker.last_error or worker.mismatch or worker.state.last_error or None


def _kv_cache_dtype(state: WorkerState) -> str | None:
    """The dtype in which the first cache group is stored, spelled as in --kv-cache-dtype."""
    dtype = state.kv_dtypes[0] if state.kv_dtypes else None
    return "fp8_e4m3" if dtype == "float8_e4m3fn" else dtype


def _describe_endpoints(endpoints: KVEventEndpoints) -> dict[str, str | None]:
    replay_address = endpoints.replay_address
    return {
        "endpoint": f"tcp://{endpoints.address}",
        "replay_endpoint": f"tcp://{replay_address}" if replay_address else None,
        "format": endpoints.format,
    }
