"""Measures the time of a routing decision, and the memory of the router's KV index.

The baseline is the time to hash the prompt's pages, which no decision can avoid.
"""

import random
import time
import tracemalloc
from collections.abc import Callable
from statistics import median

from benchmarks.harness import print_table
from kvrelay.cache.event_codec import decode_batch, encode_batch
from kvrelay.cache.events import BlockStored
from kvrelay.cache.hashing import page_digests
from kvrelay.router.routing.load import LoadClaim, WorkerLoad
from kvrelay.router.routing.policies import kv_aware
from kvrelay.router.routing.prompt import HashedPrompt, PageHashing

WORKERS, PROMPT_TOKENS, PAGE, PROMPTS = 64, 8000, 16, 200
SIZES = (1_000_000, 10_000_000)
RNG = random.Random(0)


def cluster(num_pages: int, prompts: list[list[int]]) -> list[WorkerLoad]:
    """Build workers whose indexes hold `num_pages` in all.

    Every worker has the start of the prompts' shared prefix, and a few have more of each prompt.
    """
    roles = ["prefill", "decode"] * (WORKERS // 2)
    workers = [WorkerLoad(str(n), role, capacity_tokens=10**9) for n, role in enumerate(roles)]

    def store(worker: WorkerLoad, hashes: list[int]) -> None:
        worker.index.apply(decode_batch(encode_batch(0, [BlockStored(hashes, None, [], PAGE)])))

    for number, tokens in enumerate(prompts):
        hashes = list(HashedPrompt.of(tokens, None).hashes(PageHashing(PAGE)))
        for worker in RNG.sample(workers, 4 if number else WORKERS):
            store(worker, hashes[: RNG.randrange(64, len(hashes))])
    for worker in workers:
        while (missing := num_pages // WORKERS - sum(map(len, worker.index.tiers.values()))) > 0:
            store(worker, [RNG.getrandbits(64) - 2**63 for _ in range(min(missing, 256))])
    return workers


def decider(workers: list[WorkerLoad]) -> Callable[[list[int]], object]:
    by_role = [[w for w in workers if w.role == role] for role in ("decode", "prefill")]

    def decide(tokens: list[int]) -> None:
        """Hash the prompt, pick a worker of each role, add the load to both, and remove it."""
        prompt = HashedPrompt.of(tokens, None)
        for claim in [
            LoadClaim(kv_aware(candidates, prompt, RNG), prompt, candidates)
            for candidates in by_role
        ]:
            claim.release()
            claim.stop_expecting_pages()

    return decide


def main() -> None:
    shared = RNG.choices(range(50_000), k=1024)
    own = PROMPT_TOKENS - len(shared)
    prompts = [shared + RNG.choices(range(50_000), k=own) for _ in range(PROMPTS)]
    tasks: list[Callable[[list[int]], object]] = [lambda tokens: page_digests(tokens, PAGE, b"")]
    page_bytes = []
    for num_pages in SIZES:
        tracemalloc.start()
        tasks.append(decider(cluster(num_pages, prompts)))
        page_bytes.append(tracemalloc.get_traced_memory()[0] / num_pages)
        tracemalloc.stop()
    times_s: list[list[float]] = [[] for _ in tasks]
    for tokens in prompts * 5:  # Taking turns spreads the machine's noise over all.
        for task, taken_s in RNG.sample(list(zip(tasks, times_s, strict=True)), len(tasks)):
            started_s = time.perf_counter()
            task(tokens)
            taken_s.append(time.perf_counter() - started_s)
    hashing_s, *deciding_s = map(median, times_s)
    rows = [
        [f"{n:,}", f"{s * 1e3:.2f}", f"{hashing_s * 1e3:.2f}", f"{s / hashing_s:.2f}x", f"{b:.0f}"]
        for n, s, b in zip(SIZES, deciding_s, page_bytes, strict=True)
    ]
    headings = ["Indexed pages", "Decision, ms", "Hashing alone, ms", "Ratio (target 5x)"]
    print_table([*headings, "Bytes a page (target 250)"], rows)


if __name__ == "__main__":
    main()
