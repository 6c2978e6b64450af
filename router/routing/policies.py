"""The routing policies of `--policy`. Each picks one worker among candidates of one role."""

from collections.abc import Callable
from random import Random

from kvrelay.router.routing.load import WorkerLoad, turnover_floor
from kvrelay.router.routing.prompt import HashedPrompt

Policy = Callable[[list[WorkerLoad], HashedPrompt, Random], WorkerLoad]

# The cost of an uncached token, where a token of load costs 1. Load delays only this request, but a
# cache miss also delays later requests and evicts a page. A miss costs less on a decode worker,
# which only receives the token's KV.
_MISS_WEIGHTS = {"prefill": 8, "decode": 4}
_EVICTION_WEIGHT = 4  # Each unit of extra turnover adds this multiple of a worker's misses.
_EVICTION_SLACK = 0.25  # Sets the cap on that penalty: see `costs`.


def costs(workers: list[WorkerLoad], prompt: HashedPrompt) -> list[float]:
    """Each worker's cost for the prompt, in tokens: its load plus its weighted cache misses.

    A worker's *turnover* is how many times over this router's misses have filled its cache. A cache
    with a higher turnover than the others evicts younger pages, so its misses count for more.
    Otherwise one shared system prompt would draw all light traffic to one cache. With this penalty,
    a worker's misses are capped at the most that any worker has, plus `_EVICTION_SLACK` times its
    own.
    """
    missing = [worker.missing_tokens(prompt) for worker in workers]
    floor, most_missing, result = turnover_floor(workers), max(missing), []
    for worker, tokens in zip(workers, missing, strict=True):
        extra_turnover = max((worker.turnover or 0) - floor, 0)
        misses = min(
            tokens * (1 + _EVICTION_WEIGHT * extra_turnover),
            most_missing + _EVICTION_SLACK * tokens,
        )
        result.append(worker.load_tokens + _MISS_WEIGHTS[worker.role] * misses)
    return result


def kv_aware(workers: list[WorkerLoad], prompt: HashedPrompt, rng: Random) -> WorkerLoad:
    """Pick the lowest cost. Among equals, pick the worker that was picked longest ago."""
    cost_of = dict(zip(workers, costs(workers, prompt), strict=True))
    return min(workers, key=lambda worker: (cost_of[worker], worker.last_turn))


def round_robin(workers: list[WorkerLoad], prompt: HashedPrompt, rng: Random) -> WorkerLoad:
    """Pick the worker that was picked longest ago, which stays fair as workers come and go."""
    return min(workers, key=lambda worker: worker.last_turn)


def random(workers: list[WorkerLoad], prompt: HashedPrompt, rng: Random) -> WorkerLoad:
    return rng.choice(workers)


def power_of_two(workers: list[WorkerLoad], prompt: HashedPrompt, rng: Random) -> WorkerLoad:
    """Pick the less loaded of two random workers."""
    return min(rng.sample(workers, min(len(workers), 2)), key=lambda worker: worker.load_tokens)


POLICIES: dict[str, Policy] = {
    policy.__name__: policy for policy in (kv_aware, round_robin, random, power_of_two)
}
