"""How a worker is picked from those of one role that could take a prompt."""

from collections.abc import Callable
from random import Random

from kvrelay.router.routing.load import WorkerLoad, turnover_floor
from kvrelay.router.routing.prompt import HashedPrompt

Policy = Callable[[list[WorkerLoad], HashedPrompt, Random], WorkerLoad]

# A queued token delays this request. A missing one also delays all that come after it, and
# evicts something. Decode only has to receive it.
_MISS_WEIGHTS = {"prefill": 8, "decode": 4}
_EVICTION_WEIGHT = 4
_EVICTION_SLACK = 0.25


def costs(workers: list[WorkerLoad], prompt: HashedPrompt) -> list[float]:
    """Each worker's queue, plus the work that its cache does not save, in tokens.

    A cache that is overwritten faster than the others evicts younger pages, so its misses count
    for more, up to a little over the coldest worker's. Without that, one shared system prompt
    would draw all light traffic to one cache.
    """
    missing = [worker.missing_tokens(prompt) for worker in workers]
    floor, coldest, result = turnover_floor(workers), max(missing), []
    for worker, tokens in zip(workers, missing, strict=True):
        lead = max((worker.turnover or 0) - floor, 0)
        misses = min(tokens * (1 + _EVICTION_WEIGHT * lead), coldest + _EVICTION_SLACK * tokens)
        result.append(worker.load_tokens + _MISS_WEIGHTS[worker.role] * misses)
    return result


def kv_aware(workers: list[WorkerLoad], prompt: HashedPrompt, rng: Random) -> WorkerLoad:
    cost_of = dict(zip(workers, costs(workers, prompt), strict=True))
    return min(workers, key=lambda worker: (cost_of[worker], worker.last_turn))


def round_robin(workers: list[WorkerLoad], prompt: HashedPrompt, rng: Random) -> WorkerLoad:
    """Takes whoever has waited longest, which stays fair as the workers change."""
    return min(workers, key=lambda worker: worker.last_turn)


def random(workers: list[WorkerLoad], prompt: HashedPrompt, rng: Random) -> WorkerLoad:
    return rng.choice(workers)


def power_of_two(workers: list[WorkerLoad], prompt: HashedPrompt, rng: Random) -> WorkerLoad:
    return min(rng.sample(workers, min(len(workers), 2)), key=lambda worker: worker.load_tokens)


POLICIES: dict[str, Policy] = {
    policy.__name__: policy for policy in (kv_aware, round_robin, random, power_of_two)
}
