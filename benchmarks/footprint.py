"""Measures the start-up time, memory under load and idle CPU of `kvrelay serve`. Linux only."""

import asyncio
import re
import time
from contextlib import aclosing
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import KVRELAY, MODEL, print_table, running
from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.model.files import weight_files
from kvrelay.common.model.source import open_model
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.load.synthetic import LoadSettings, apply_load, summarize

POOL_TOKENS = 8192
IDLE_S = 30
# Long prompts, then the widest batch. Each touches the whole of the pool.
LOADS = [
    LoadSettings(num_requests=3, input_tokens=4000, output_tokens=8),
    LoadSettings(num_requests=128, input_tokens=16, output_tokens=48, concurrency=128),
]


async def load_and_list_workers(url: str) -> Any:
    async with aclosing(EndpointClient(url)) as endpoint:
        for load in LOADS:
            if errors := summarize(await apply_load(endpoint, MODEL, load), load)["errors"]:
                raise SystemExit(errors[0])
        return (await endpoint.get("/cluster"))["workers"]


def peak_resident_mb(pid: int) -> float:
    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) * 1024 / 1e6


def idle_percent(pid: int) -> float:
    root = psutil.Process(pid)
    processes = [root, *root.children(recursive=True)]

    def used_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before_s = used_s()
    time.sleep(IDLE_S)
    return 100 * (used_s() - before_s) / IDLE_S


def main() -> None:
    source = open_model(ModelSettings(MODEL))
    command: list[object] = [KVRELAY, "serve", MODEL, "--device", "cpu"]
    with running(command, "/ready"):
        pass  # Puts the model and the kernels on disk.
    with running(command, "/ready") as server:
        rows = [["Start to `/ready`", f"{server.start_up_s:.1f} s", "20 s"]]
        rows.append(["Idle, all processes", f"{idle_percent(server.pid):.1f}% of a core", "10%"])
    config = source.config
    pool_mb = POOL_TOKENS * config.num_layers * config.num_kv_heads * config.head_dim * 4 / 1e6
    weights_mb = sum(path.stat().st_size for path in weight_files(source.folder)) / 1e6
    with running([*command, "--max-total-tokens", POOL_TOKENS], "/ready") as server:
        for worker in asyncio.run(load_and_list_workers(server.url)):
            extra_mb = peak_resident_mb(worker["pids"][0]) - weights_mb - pool_mb
            label = f"Peak memory of {worker['role']}, beyond weights and pool"
            rows.append([label, f"{extra_mb:.0f} MB", "500 MB"])
    print_table(["", "Measured", "Limit"], rows)


if __name__ == "__main__":
    main()
