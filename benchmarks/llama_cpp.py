"""Runs llama.cpp, the *peer* that the CPU benchmarks compare kvrelay with.

It needs a native build of llama.cpp, and the model as a GGUF file.
"""

import argparse
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Whether flash attention is faster depends on the CPU and the workload, so llama.cpp is measured
# both ways and credited with the better result.
FLASH_ATTENTION = ("on", "off")


@dataclass(frozen=True)
class LlamaCpp:
    """A llama.cpp build's folder of programs, and the GGUF model to run them on."""

    programs: Path
    gguf: Path

    def command(self, program: str, flash: str, threads: int, *more: object) -> list[object]:
        return [self.programs / program, "-m", self.gguf, "-fa", flash, "-t", threads, *more]

    def prefill_rate(self, flash: str, num_tokens: int) -> float:
        options = ["-p", num_tokens, "-n", 0, "-r", 1, "-o", "jsonl"]
        return float(_last_json(self.command("llama-bench", flash, 1, *options))["avg_ts"])

    def decode_rate(self, flash: str, batch: int, context: int, steps: int) -> float:
        # -pps computes the context once and copies its KV to each sequence, which is not timed.
        shape = ["-npp", context, "-ntg", steps, "-npl", batch, "-c", batch * (context + 256)]
        options = [*shape, "-pps", "-tb", 1, "--output-format", "jsonl"]
        return float(
            _last_json(self.command("llama-batched-bench", flash, 1, *options))["speed_tg"]
        )


def _last_json(command: list[object]) -> Any:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=3600)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return json.loads([line for line in done.stdout.splitlines() if line.startswith("{")][-1])


def add_peer_flags(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument("--llama-bin", type=Path, required=required, help="llama.cpp's build/bin")
    parser.add_argument("--gguf", type=Path, required=required, help="the model, as a GGUF file")


def read_peer(args: argparse.Namespace) -> LlamaCpp:
    if not (args.llama_bin and args.gguf):
        raise SystemExit("the peer needs --llama-bin and --gguf")
    for path in (args.llama_bin / "llama-server", args.gguf):
        if not path.is_file():
            raise SystemExit(f"{path} is missing. docs/performance.md says how to make it.")
    return LlamaCpp(args.llama_bin, args.gguf)


def parse_arguments(description: str | None) -> tuple[LlamaCpp, int]:
    """Parse the command line, and return the llama.cpp build and the number of rounds."""
    parser = argparse.ArgumentParser(description=description)
    add_peer_flags(parser, required=True)
    parser.add_argument("--rounds", type=int, default=3, help="the median round is reported")
    args = parser.parse_args()
    return read_peer(args), args.rounds
