"""Starts the servers that the goodput, prediction and batch benchmarks measure, by name."""

import contextlib
import re
from collections.abc import Iterator

from benchmarks.goodput_client import GoodputClient
from benchmarks.harness import KVRELAY, MODEL, NO_SPECULATION, running, word_ids
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.workloads import MAX_CONTEXT_TOKENS, MachineSpeed
from kvrelay.common.machine import usable_cores
from kvrelay.drills.load.goodput import Targets

SERVER_NAMES = "tuned, tuned-colocated, split-N, colocated-N or llama-N, for chunks of N tokens"


def server_name(text: str) -> str:
    if not re.fullmatch(r"tuned(-colocated)?|(split|colocated|llama)-[1-9]\d*", text):
        raise ValueError(f"{text!r} is not {SERVER_NAMES}")
    return text


def target_flags(targets: Targets) -> list[object]:
    return ["--ttft-target", targets.ttft_s, "--itl-target", targets.itl_s]


def kvrelay_flags(name: str, targets: Targets) -> list[object]:
    """The flags of `kvrelay serve` for a server. Only the tuned servers are told the targets."""
    family, _, variant = name.partition("-")
    if family == "tuned":
        return [*target_flags(targets), *(["--prefill", 0] if variant else [])]
    placement = ["--max-local-prefill-tokens", 32] if family == "split" else ["--prefill", 0]
    return ["--chunked-prefill-size", variant, *placement]


@contextlib.contextmanager
def kvrelay_server(*flags: object) -> Iterator[GoodputClient]:
    """Start `kvrelay serve`, and yield a client once the server is warm."""
    command = [KVRELAY, "serve", MODEL, *NO_SPECULATION, "--device", "cpu", *flags]
    with _warm_server(command, "/ready") as client:
        yield client


@contextlib.contextmanager
def llama_server(peer: LlamaCpp, chunk: int, slots: int, flash: str) -> Iterator[GoodputClient]:
    """Start `llama-server` on all the cores, and yield a client once the server is warm."""
    flags = ["-b", chunk, "-ub", chunk, "-np", slots, "-c", slots * (MAX_CONTEXT_TOKENS + 16)]
    flags += ["--no-cache-prompt", "--cache-ram", 0]
    command = peer.command("llama-server", flash, usable_cores(), *flags)
    with _warm_server(command, "/health") as client:
        yield client


def probe_machine() -> MachineSpeed:
    with kvrelay_server("--prefill", 0, "--chunked-prefill-size", 256) as client:
        return client.probe_speed()


@contextlib.contextmanager
def _warm_server(command: list[object], ready_path: str) -> Iterator[GoodputClient]:
    with running(command, ready_path) as server:
        client = GoodputClient(server.url, word_ids())
        client.warm_up()
        yield client
