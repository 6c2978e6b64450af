"""Measures the CPU time that an open status page costs the router.

A real router polls stand-in workers, and serves a few requests a second so that the page has a full
minute to show. A headless Chromium alternates between the status page and a blank page.
"""

import random
import time
from statistics import mean

import httpx
import psutil

from benchmarks.browser import open_browser
from benchmarks.harness import KVRELAY, MODEL, Server, new_parser, print_table, running, word_ids
from benchmarks.stand_in_workers import router_flags, running_stand_ins
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import COUNT, ModelSettings, number
from kvrelay.common.model.source import open_model
from kvrelay.storage.model_fingerprint import model_fingerprint

_REQUESTS_PER_S = 2
_NUM_BURST_POLLS = 500
_COUNT_POLLS = "return performance.getEntriesByName(location.href + 'cluster/summary').length"
_COUNT_CARDS = "return document.querySelectorAll('.worker').length"


def core_share_under_load(router: Server, client: httpx.Client, duration_s: int) -> float:
    """Send requests at a steady rate, and return the share of a core that the router used."""
    process, start_s = psutil.Process(router.pid), time.monotonic()
    before_s = sum(process.cpu_times()[:2])
    for count in range(1, duration_s * _REQUESTS_PER_S + 1):
        client.post(f"{router.url}/v1/completions", json={"prompt": "Write."}).raise_for_status()
        time.sleep(max(start_s + count / _REQUESTS_PER_S - time.monotonic(), 0))
    return (sum(process.cpu_times()[:2]) - before_s) / (time.monotonic() - start_s)


def cpu_s_per_poll(router: Server, client: httpx.Client) -> float:
    """Poll back to back. This has less noise than the page's cost, but also warmer CPU caches."""
    process = psutil.Process(router.pid)
    before_s = sum(process.cpu_times()[:2])
    for _ in range(_NUM_BURST_POLLS):
        client.get(f"{router.url}/cluster/summary").raise_for_status()
    return (sum(process.cpu_times()[:2]) - before_s) / _NUM_BURST_POLLS


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--workers", type=flag_type(COUNT), default=64, help="a quarter prefill")
    parser.add_argument("--rounds", type=flag_type(COUNT), default=5, help="closed, then open")
    parser.add_argument(
        "--seconds", type=flag_type(number(int, 2, 200)), default=20, help="of each"
    )
    args = parser.parse_args()
    roles = ["prefill" if at < args.workers // 4 else "decode" for at in range(args.workers)]
    fingerprint = model_fingerprint(open_model(ModelSettings(MODEL)).config)
    rng, words = random.Random(0), word_ids()
    closed_shares, open_shares, num_polls = [], [], 0
    with running_stand_ins(roles, fingerprint) as workers:
        for worker in workers:
            worker.reply = [(rng.uniform(0, 0.05), word) for word in rng.choices(words, k=4)]
        command = [KVRELAY.with_name("kvrelay-router"), MODEL, *router_flags(workers)]
        with (
            running(command, "/ready") as router,
            open_browser() as browser,
            httpx.Client(trust_env=False, timeout=60) as client,
        ):
            core_share_under_load(router, client, 2 * args.seconds)  # Fills the last minute.
            for _ in range(args.rounds):
                browser.get("about:blank")
                closed_shares.append(core_share_under_load(router, client, args.seconds))
                browser.get(f"{router.url}/")
                open_shares.append(core_share_under_load(router, client, args.seconds))
                num_polls += browser.execute_script(_COUNT_POLLS)
                if (num_cards := browser.execute_script(_COUNT_CARDS)) != args.workers:
                    raise SystemExit(f"the page showed {num_cards} workers, not {args.workers}")
            poll_s = cpu_s_per_poll(router, client)
    costs = [opened - closed for opened, closed in zip(open_shares, closed_shares, strict=True)]
    rows = [
        [name, f"{mean(shares):.2%}", f"{min(shares):.2%} to {max(shares):.2%}"]
        for name, shares in (
            ("No page open", closed_shares),
            ("One page open", open_shares),
            ("The page's cost (target: under 1%)", costs),
        )
    ]
    print_table([f"The router's share of a core, {args.workers} workers", "Mean", "Range"], rows)
    print(f"\nThe page polled {num_polls} times in {args.rounds * args.seconds} s.")
    print(f"Sent back to back, a poll takes {poll_s * 1e3:.2f} ms of the router's CPU time.")


if __name__ == "__main__":
    main()
