"""Notices a worker whose KV pool is much smaller than the pools of its role's other workers.

A default pool is a share of the memory that is free when the worker starts. A worker that is added
later, or moved off a lost node, finds less free memory.
"""

from typing import Any

from kvrelay.common.worker_state import OWN_ENGINE

_SMALL_RATIO = 0.9  # Workers that start together differ by a few percent.


def describe_small_pool(worker: dict[str, Any], workers: list[dict[str, Any]]) -> str | None:
    """A warning if `worker` has a small pool, or None. Arguments are entries of `GET /cluster`."""
    if worker.get("engine", OWN_ENGINE) != OWN_ENGINE:  # Another engine sizes its own pool.
        return None
    role = worker["role"]
    own = (each for each in [worker, *workers] if each.get("engine", OWN_ENGINE) == OWN_ENGINE)
    largest = max((each for each in own if each["role"] == role), key=_num_tokens)
    if _num_tokens(worker) >= _SMALL_RATIO * _num_tokens(largest):
        return None
    return (
        f"{worker['id']} has a KV pool of {_num_tokens(worker):,} tokens, but {largest['id']} has "
        f"{_num_tokens(largest):,}: a default pool is a share of the memory that is free when its "
        f"worker starts. For equal pools, start the cluster with --{role}-max-total-tokens."
    )


def _num_tokens(worker: dict[str, Any]) -> int:
    return int(worker["pages"]["total"] * (worker["page_size"] or 0))
