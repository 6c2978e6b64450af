"""What the router tells operators: its workers, and how it would route a prompt."""

from typing import Any

from kvrelay.cache.events import Medium
from kvrelay.common.net.addresses import split_address
from kvrelay.proto.worker_pb2 import Pages, State
from kvrelay.router.dispatch.worker_selector import WorkerSelector
from kvrelay.router.routing.policies import costs
from kvrelay.router.routing.prompt import HashedPrompt
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.registry import WorkerRegistry

_PAGES = State().pages.DESCRIPTOR.fields
_TOTALS = State().totals.DESCRIPTOR.fields
_HISPARSE = State().hisparse.DESCRIPTOR.fields
_TIERS = dict(zip(Medium, ("device", "host", "disk", "external"), strict=True))


def describe_worker(worker: WorkerHandle) -> dict[str, Any]:
    """Its entry in `GET /cluster`."""
    state, view, stream = worker.state, worker.view, worker.state.events
    totals = {field.name: getattr(state.totals, field.name) for field in _TOTALS}
    hisparse = {field.name: getattr(state.hisparse, field.name) for field in _HISPARSE}
    events = {
        "endpoint": f"tcp://{stream.address}",
        "replay_endpoint": f"tcp://{stream.replay_address}",
        "format": stream.format,
    }
    return {
        "id": worker.id,
        "role": worker.role,
        "state": worker.status,
        "host": split_address(worker.address)[0] if worker.address else None,
        "address": worker.address,
        "node": worker.node,
        "pids": list(state.pids),
        "pp_size": state.pp_size or None,
        "tp_size": state.tp_size or None,
        "incarnation": state.peer.incarnation or None,
        "version": state.version or None,
        "kernels": state.kernels or None,
        "weights_revision": state.peer.spec.weights_revision or None,
        "dtype": state.peer.spec.dtype or None,
        "page_size": state.peer.spec.page_size or None,
        "restarts": worker.restarts,
        "last_error": worker.last_error or worker.mismatch or state.last_error or None,
        "warning": state.warning or None,
        "fault_injection": bool(state.alarm_port),
        "faults_fired": dict(state.faults_fired),
        "rss_bytes": state.rss_bytes,
        "running": state.running,
        "waiting": state.waiting,
        "rooms": state.rooms,
        "oldest_quarantine_s": state.quarantine_s,
        "load": {
            "requests": view.requests,
            "tokens": view.own_tokens,
            "other_routers_tokens": view.other_tokens,
        },
        "kv_events": events if state.HasField("events") else None,
        "index": {
            "pages": {
                _TIERS[tier]: len(pages) for tier, pages in view.index.tiers.items() if pages
            },
            "expected_pages": view.index.num_expected,
            "in_sync": not worker.replica.is_behind,
            "replays": worker.replica.replays,
            "snapshots": worker.replica.snapshots,
        },
        "pages": _counts(state.pages),
        "other_pages": {name: _counts(pages) for name, pages in sorted(state.other_pages.items())},
        "pending_writes": state.pending_writes,
        "hisparse": hisparse if state.HasField("hisparse") else None,
        "totals": {k: v if isinstance(v, int | float) else dict(v) for k, v in totals.items()},
    }


def _counts(pages: Pages) -> dict[str, int]:
    return {field.name: getattr(pages, field.name) for field in _PAGES}


def explain(
    prompt: HashedPrompt, registry: WorkerRegistry, routing: WorkerSelector
) -> list[dict[str, Any]]:
    decodes = registry.pairs.decodes
    chosen = [routing.choose(decodes, prompt)] if decodes else []
    prefills = registry.pairs.feeders(chosen[0]) if chosen else []
    if prefills and _needs_handoff(chosen[0], prompt):
        chosen.append(routing.choose(prefills, prompt))
    rows = []
    cost_of: dict[WorkerHandle, float] = {}
    for rivals in filter(None, (decodes, prefills)):
        cost_of |= dict(zip(rivals, costs([each.view for each in rivals], prompt), strict=True))
    for worker in registry.workers:
        view = worker.view
        overlap = view.index.overlap(prompt.hashes(view.paging))
        rows.append(
            {
                "id": worker.id,
                "role": worker.role,
                "state": worker.status,
                "overlap_tokens": {
                    _TIERS[tier]: pages * view.paging.page_size for tier, pages in overlap.items()
                },
                "missing_tokens": view.missing_tokens(prompt),
                "load_tokens": view.load_tokens,
                "cost": round(cost_of[worker]) if worker in cost_of else None,
                "chosen": worker in chosen,
            }
        )
    return rows


def _needs_handoff(decode: WorkerHandle, prompt: HashedPrompt) -> bool:
    view = decode.view
    cached = sum(view.index.overlap(prompt.hashes(view.paging)).values()) * view.paging.page_size
    return prompt.num_tokens - cached > decode.state.local_prefill_tokens
