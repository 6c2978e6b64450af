"""The report behind `POST /explain`: where a prompt would be routed now, and why."""

from typing import Any

from kvrelay.router.dispatch.worker_selector import WorkerSelector
from kvrelay.router.observability.worker_report import TIER_NAMES
from kvrelay.router.routing.policies import costs
from kvrelay.router.routing.prompt import HashedPrompt
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.registry import WorkerRegistry


def explain_routing(
    prompt: HashedPrompt, registry: WorkerRegistry, selector: WorkerSelector
) -> list[dict[str, Any]]:
    """A row for each worker. Only candidates for the prompt have a cost. No load is claimed."""
    decodes = registry.pairing.decodes
    chosen = [selector.choose(decodes, prompt)] if decodes else []
    prefills = registry.pairing.prefills_for(chosen[0]) if chosen else []
    if prefills and _needs_handoff(chosen[0], prompt):
        prefill = selector.choose(prefills, prompt)
        chosen += [] if selector.prefers_local(chosen[0], prefill, prompt) else [prefill]
    cost_of: dict[WorkerHandle, float] = {}
    for candidates in filter(None, (decodes, prefills)):
        cost_of |= zip(candidates, costs([each.load for each in candidates], prompt), strict=True)
    return [
        {
            "id": worker.id,
            "role": worker.role,
            "state": worker.status,
            "overlap_tokens": _cached_tokens_by_tier(worker, prompt),
            "missing_tokens": worker.load.missing_tokens(prompt),
            "load_tokens": worker.load.load_tokens,
            "cost": round(cost_of[worker]) if worker in cost_of else None,
            "chosen": worker in chosen,
        }
        for worker in registry.workers
    ]


def _cached_tokens_by_tier(worker: WorkerHandle, prompt: HashedPrompt) -> dict[str, int]:
    hashing = worker.load.hashing
    overlap = worker.load.index.overlap(prompt.hashes(hashing))
    return {TIER_NAMES[tier]: pages * hashing.page_size for tier, pages in overlap.items()}


def _needs_handoff(decode: WorkerHandle, prompt: HashedPrompt) -> bool:
    """Predict whether the decode worker would ask for a prefill worker, unless told not to."""
    cached_tokens = sum(_cached_tokens_by_tier(decode, prompt).values())
    return prompt.num_tokens - cached_tokens > decode.state.local_prefill_tokens
