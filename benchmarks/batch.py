"""Measures what a background batch and interactive chats cost each other.

The cluster is `kvrelay serve` with only its two targets, which follow from the machine's speed as
in benchmarks/goodput.py. Each round runs `kvrelay batch` alone, and then a batch of the same
lengths while chats arrive. The chats keep arriving for as long as the batch took alone.
"""

import json
import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.goodput_client import Outcome
from benchmarks.goodput_servers import kvrelay_flags, kvrelay_server, probe_machine
from benchmarks.harness import KVRELAY, new_parser, print_table, word_ids
from benchmarks.workloads import Arrival, arrivals
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import COUNT, number
from kvrelay.drills.load.goodput import Targets

_BATCH_TIMEOUT_S = 3600


def write_batch(path: Path, shapes: list[Arrival]) -> Path:
    """Write a batch of new random prompts, which no cache holds."""
    words = word_ids()
    with path.open("w") as file:
        for index, shape in enumerate(shapes):
            body = {
                "prompt": random.choices(words, k=shape.input_tokens),
                "max_tokens": shape.output_tokens,
                "temperature": 0,
                "ignore_eos": True,
            }
            line = {"custom_id": str(index), "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=file)
    return path


def time_batch(url: str, path: Path, shapes: list[Arrival]) -> float:
    """Run `kvrelay batch`, check that it did all the work, and return its seconds."""
    output, started_s = path.with_suffix(".out"), time.perf_counter()
    command = [str(part) for part in (KVRELAY, "batch", path, "-o", output, "--url", url)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=_BATCH_TIMEOUT_S)
    elapsed_s = time.perf_counter() - started_s
    results = [] if done.returncode else list(map(json.loads, output.read_text().splitlines()))
    usages = [result["response"]["body"]["usage"] for result in results if not result["error"]]
    if sum(u["completion_tokens"] for u in usages) != sum(s.output_tokens for s in shapes):
        raise SystemExit(f"the batch did not do all its work:\n{done.stderr}")
    return elapsed_s


def describe_chats(outcomes: list[Outcome], targets: Targets) -> list[str]:
    return [
        f"{sum(outcome.is_good(targets) for outcome in outcomes)} of {len(outcomes)}",
        f"{max(outcome.ttft_s for outcome in outcomes):.2f} s",
        f"{max(outcome.longest_gap_s for outcome in outcomes) * 1e3:.0f} ms",
    ]


def main() -> None:
    parser, count = new_parser(__doc__), flag_type(COUNT)
    add = parser.add_argument
    add("--prompts", type=count, default=200, help="in the batch, from the mixed workload")
    add("--chat-load", type=flag_type(number(float, 1e-3)), default=0.1, help="share of capacity")
    add("--rounds", type=count, default=2, help="each with another seed")
    args = parser.parse_args()
    speed, rows = probe_machine(), []
    targets, chat_rate = speed.targets, args.chat_load * speed.capacity("outputs")
    with (
        kvrelay_server(*kvrelay_flags("tuned", targets)) as client,
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(1) as pool,
    ):
        for seed in range(args.rounds):
            shapes = arrivals("mixed", args.prompts, 1, seed)
            first, second = (write_batch(Path(folder, f"{n}-{seed}"), shapes) for n in range(2))
            alone_s = time_batch(client.url, first, shapes)
            batch = pool.submit(time_batch, client.url, second, shapes)
            chats = client.run_trial(arrivals("outputs", chat_rate, alone_s, seed), targets)
            beside_s = batch.result()
            times = [f"{alone_s:.1f} s", f"{beside_s:.1f} s", f"{alone_s / beside_s:.0%}"]
            rows.append([str(seed), *times, *describe_chats(chats, targets)])
            print(rows[-1], flush=True)
    batch_headings = ["Batch alone", "Beside chats", "Its speed (target 80%)"]
    print_table(["Seed", *batch_headings, "Good chats", "Longest TTFT", "Longest gap"], rows)
    print(
        f"\n{chat_rate:.2f} chats a second, with targets of {targets.ttft_s} s "
        f"and {targets.itl_s * 1e3:.0f} ms."
    )


if __name__ == "__main__":
    main()
