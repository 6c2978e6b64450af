"""Measures how long `kvrelay role` takes, idle and under load, and the pause that streams see."""

import asyncio
import random
import time
from contextlib import aclosing
from itertools import pairwise

from benchmarks.harness import KVRELAY, MODEL, NO_SPECULATION, new_parser, print_table, running
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.load.synthetic import TOKEN_IDS

NUM_STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 4, 256, 64
TARGET_S = 2


async def switch_s(endpoint: EndpointClient, worker: str, role: str) -> float:
    started_s = time.perf_counter()
    await endpoint.call("POST", f"/workers/{worker}/role", {"role": role})
    return time.perf_counter() - started_s


async def stream(endpoint: EndpointClient, worker: str, started: asyncio.Event) -> float:
    """Runs a request on `worker`, and returns the longest gap between two of its tokens."""
    prompt, arrivals_s = random.choices(TOKEN_IDS, k=PROMPT_TOKENS), []
    body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True}
    async for _ in endpoint.stream("/v1/completions", body, {"x-kvrelay-prefer": worker}):
        arrivals_s.append(time.perf_counter())
        started.set()
    return max(later - earlier for earlier, later in pairwise(arrivals_s))


async def switch_under_load(endpoint: EndpointClient, worker: str, role: str) -> list[float]:
    """Switches a worker that has requests. Returns the switch's time, and the longest gap."""
    started = asyncio.Event()
    streams = asyncio.gather(*(stream(endpoint, worker, started) for _ in range(NUM_STREAMS)))
    await asyncio.wait_for(started.wait(), 120)
    return [await switch_s(endpoint, worker, role), max(await streams)]


async def measure(url: str, rounds: int) -> list[list[str]]:
    worst: dict[str, list[float]] = {}

    def note(case: str, seconds: list[float]) -> None:
        worst[case] = list(map(max, worst.get(case, seconds), seconds))

    async with aclosing(EndpointClient(url)) as endpoint:
        for worker, role in (("prefill-0", "decode"), ("decode-0", "prefill")):
            note(f"To {role}, for the first time", [await switch_s(endpoint, worker, role)])
        for _ in range(rounds):
            for role in ("decode", "prefill"):
                note(f"To {role}, idle", [await switch_s(endpoint, "decode-0", role)])
            for role in ("decode", "prefill"):
                seconds = await switch_under_load(endpoint, "decode-0", role)
                note(f"To {role}, with {NUM_STREAMS} requests", seconds)
    return [
        [case, f"{switch:.2f}", f"{TARGET_S} s", f"{gap[0]:.2f}" if gap else ""]
        for case, (switch, *gap) in worst.items()
    ]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5, help="each row is the worst of these")
    args = parser.parse_args()
    # --enable-fault-injection lets a request name its worker.
    command: list[object] = [KVRELAY, "serve", args.model, *NO_SPECULATION]
    with running([*command, "--enable-fault-injection"], "/ready") as server:
        rows = asyncio.run(measure(server.url, args.rounds))
    print_table(["Switch", "Time, s", "Target", "Longest gap of a stream, s"], rows)


if __name__ == "__main__":
    main()
