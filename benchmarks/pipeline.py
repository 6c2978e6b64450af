"""Compares a long prompt's TTFT on two pipeline stages and on one, with a core for each stage."""

import random
import time
from statistics import median

import httpx

from benchmarks.harness import KVRELAY, MODEL, NO_SPECULATION, print_table, running
from kvrelay.drills.load.synthetic import TOKEN_IDS

LENGTHS = (2048, 4096)
ROUNDS = 5


def ttft_s(url: str, num_tokens: int) -> float:
    body = {"prompt": random.choices(TOKEN_IDS, k=num_tokens), "max_tokens": 1}
    started_s = time.perf_counter()
    httpx.post(f"{url}/v1/completions", json=body, timeout=600, trust_env=False).raise_for_status()
    return time.perf_counter() - started_s


def main() -> None:
    serve = [
        KVRELAY,
        "serve",
        MODEL,
        *NO_SPECULATION,
        "--device",
        "cpu",
        "--threads",
        1,
        "--prefill-pp-size",
    ]
    rows = []
    with running([*serve, 1], "/ready") as one, running([*serve, 2], "/ready") as two:
        for length in LENGTHS:
            rounds = [[ttft_s(server.url, length) for server in (one, two)] for _ in range(ROUNDS)]
            one_s, two_s = map(median, zip(*rounds, strict=True))
            rows.append(
                [f"{length:,}", f"{one_s:.2f} s", f"{two_s:.2f} s", f"{one_s / two_s:.2f}x"]
            )
    print_table(["Prompt tokens", "TTFT, one stage", "Two stages", "Ratio (target 1.5x)"], rows)


if __name__ == "__main__":
    main()
