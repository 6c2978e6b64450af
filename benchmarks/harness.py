"""The helpers that the benchmarks share: the model, starting a server, and printing results."""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
import torch

from benchmarks.tables import print_markdown
from kvrelay.common.config.settings import LOOPBACK
from kvrelay.common.machine import usable_cores
from kvrelay.common.model.files import find_model, read_json
from kvrelay.common.net.addresses import listen

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KVRELAY = Path(sys.executable).with_name("kvrelay")
# A model repeats itself on random prompts, so speculative decoding would flatter the results.
NO_SPECULATION = ("--speculative-algorithm", "off")
_START_TIMEOUT_S = 300
_STOP_TIMEOUT_S = 60


@dataclass(frozen=True)
class Server:
    """A server process that `running` has started, and the time that it took to become ready."""

    url: str
    pid: int
    start_up_s: float


def free_port() -> int:
    with listen(LOOPBACK) as probe:
        port: int = probe.getsockname()[1]
    return port


@contextlib.contextmanager
def running(command: list[object], ready_path: str, port_flag: str = "--port") -> Iterator[Server]:
    """Starts `command` with an HTTP port, and yields once `ready_path` answers 200."""
    port = free_port()
    url, started_s = f"http://{LOOPBACK}:{port}", time.perf_counter()
    arguments = [str(part) for part in (*command, port_flag, port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(arguments, stdout=log, stderr=log) as process,
        httpx.Client(trust_env=False) as client,
    ):
        try:
            while not _answers(client, url + ready_path):
                if process.poll() is not None or time.perf_counter() - started_s > _START_TIMEOUT_S:
                    log.seek(0)
                    sys.exit(f"{arguments[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield Server(url, process.pid, time.perf_counter() - started_s)
        finally:
            process.terminate()
            try:
                process.wait(_STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()


def _answers(client: httpx.Client, url: str) -> bool:
    try:
        return client.get(url).is_success
    except httpx.TransportError:
        return False


def word_ids() -> list[int]:
    """The ids of the model's tokens that are whole words.

    Other tokens may end within a character, and a server holds those back from a stream.
    """
    vocabulary = read_json(find_model(MODEL, None) / "tokenizer.json")["model"]["vocab"]
    return sorted(id_ for text, id_ in vocabulary.items() if re.fullmatch("Ġ[a-z]{3,}", text))


def new_parser(description: str | None) -> argparse.ArgumentParser:
    style = argparse.ArgumentDefaultsHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=style)


def describe_machine() -> str:
    cpu = torch.cpu.get_capabilities()
    bf16 = "with" if cpu.get("avx512_bf16") else "without"
    return f"{cpu['cpu_name']}, {usable_cores()} cores, {bf16} AVX-512 BF16"


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    print_markdown(describe_machine(), headings, rows)


def print_ratios(
    peer: str, ours: dict[str, float], theirs: dict[str, float], targets: dict[str, float]
) -> None:
    rows = [
        [
            name,
            f"{ours[name]:.1f}",
            f"{theirs[name]:.1f}",
            f"{ours[name] / theirs[name]:.2f}x",
            f"{target}x",
        ]
        for name, target in targets.items()
    ]
    print_table(["Tokens per second", "kvrelay", peer, "Ratio", "Target with AVX-512 BF16"], rows)
