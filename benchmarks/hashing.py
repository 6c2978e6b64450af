"""Measures what hashing the weights adds to the start-up time of `kvrelay serve`.

The workers of both roles hash every byte, and the reported share adds up their times. That is an
upper bound, since the workers hash in parallel.
"""

import time
from pathlib import Path

import torch
import xxhash
from safetensors import safe_open

from benchmarks.harness import KVRELAY, NO_SPECULATION, new_parser, print_table, running
from kvrelay.common.model.files import fetch_weights, find_model, weight_files
from kvrelay.engine.weights.safetensors_checkpoint import SafetensorsCheckpoint

NUM_WORKERS = 2


def time_scan_s(folder: Path) -> float:
    """Time the pass that reads and hashes the weights files when a rank opens them."""
    started_s = time.perf_counter()
    SafetensorsCheckpoint(folder, torch.float32, torch.device("cpu")).close()
    return time.perf_counter() - started_s


def time_copy_and_check_s(folder: Path) -> tuple[float, float]:
    """Return the times to copy every tensor out of its file, and to hash those copies."""
    copy_s = check_s = 0.0
    for path in weight_files(folder):
        with safe_open(path, framework="pt", backend="pread") as file:
            for name in file.offset_keys():
                started_s = time.perf_counter()
                data = file.get_tensor(name).flatten().view(torch.uint8).numpy().data
                copied_s = time.perf_counter()
                xxhash.xxh3_128_digest(data)
                copy_s += copied_s - started_s
                check_s += time.perf_counter() - copied_s
    return copy_s, check_s


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a hub name or a folder"
    )
    model = parser.parse_args().model
    fetch_weights(model, folder := find_model(model, None))
    command: list[object] = [KVRELAY, "serve", folder, *NO_SPECULATION, "--device", "cpu"]
    with running(command, "/ready"):
        pass  # Builds the kernels, and brings the weights into the page cache.
    with running(command, "/ready") as server:
        start_up_s = server.start_up_s
    scan_s, (copy_s, check_s) = time_scan_s(folder), time_copy_and_check_s(folder)
    hashing_s = NUM_WORKERS * (scan_s + check_s)
    rows = [
        ["Start to `/ready`", f"{start_up_s:.1f} s", ""],
        ["One worker copies the tensors", f"{copy_s:.2f} s", ""],
        ["One worker hashes the files", f"{scan_s:.2f} s", ""],
        ["One worker checks the tensors", f"{check_s:.2f} s", ""],
        ["Hashing adds at most", f"{hashing_s / (start_up_s - hashing_s):.1%}", "10%"],
    ]
    print_table([model, "Measured", "Limit"], rows)


if __name__ == "__main__":
    main()
