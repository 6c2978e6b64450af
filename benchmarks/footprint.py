"""Measures the start-up time, memory under load and idle CPU of `kvrelay serve`. Linux only."""

import asyncio
import re
import time
from contextlib import aclosing
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import KVRELAY, MODEL, NO_SPECULATION, new_parser, print_table, running
from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.model.files import weight_files
from kvrelay.common.model.source import open_model
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.load.synthetic import LoadSettings, apply_load

POOL_TOKENS = 8192
IDLE_S = 30
# Long prompts, then the widest batch. Each touches the whole of the pool.
LOADS = [
    LoadSettings(num_requests=3, input_tokens=4000, output_tokens=8),
    LoadSettings(num_requests=128, input_tokens=16, output_tokens=48, concurrency=128),
]


async def load_and_list_workers(url: str) -> Any:
    async with aclosing(EndpointClient(url)) as endpoint:
        model = await endpoint.model_name()
        for load in LOADS:
            timings = await apply_load(endpoint, model, load)
            if errors := [timing.error for timing in timings if timing.error]:
                raise SystemExit(errors[0])
        return (await endpoint.get("/cluster"))["workers"]


def peak_resident_mb(pid: int) -> float:
    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) * 1024 / 1e6


def resident_weights_mb(pids: list[int]) -> float:
    """The memory of the processes' repacked weights together. Shared pages count once."""
    maps = [m for pid in pids for m in psutil.Process(pid).memory_maps()]
    return sum(m.pss for m in maps if "kvrelay-weights" in m.path) / 1e6


def idle_percent(pid: int) -> float:
    root = psutil.Process(pid)
    processes = [root, *root.children(recursive=True)]

    def used_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before_s = used_s()
    time.sleep(IDLE_S)
    return 100 * (used_s() - before_s) / IDLE_S


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="a hub name, a folder or a GGUF")
    source = open_model(ModelSettings(parser.parse_args().model))
    command: list[object] = [KVRELAY, "serve", source.name, *NO_SPECULATION, "--device", "cpu"]
    with running(command, "/ready"):
        pass  # Puts the model and the kernels on disk.
    with running(command, "/ready") as server:
        rows = [["Start to `/ready`", f"{server.start_up_s:.1f} s"]]
        rows.append(["Idle, all processes", f"{idle_percent(server.pid):.1f}% of a core"])
    config = source.config
    pool_mb = POOL_TOKENS * config.num_layers * config.num_kv_heads * config.head_dim * 4 / 1e6
    files = (
        [file.path for file in source.gguf.files] if source.gguf else weight_files(source.folder)
    )
    files_mb = sum(path.stat().st_size for path in files) / 1e6
    with running([*command, "--max-total-tokens", POOL_TOKENS], "/ready") as server:
        workers = asyncio.run(load_and_list_workers(server.url))
        pids = [worker["pids"][0] for worker in workers]
        for worker, pid in zip(workers, pids, strict=True):
            label = f"Peak memory of {worker['role']}, beyond the files' size and the pool"
            rows.append([label, f"{peak_resident_mb(pid) - files_mb - pool_mb:.0f} MB"])
        together = f"{resident_weights_mb(pids):.0f} MB, from files of {files_mb:.0f} MB"
        rows.append(["The weights of both workers together", together])
    print_table([source.name, "Measured"], rows)


if __name__ == "__main__":
    main()
