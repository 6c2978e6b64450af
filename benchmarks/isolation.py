"""Measures how one client's costly requests delay another client, on a disaggregated cluster.

The model is a tiny random Llama with SmolLM2's tokenizer and 131,072 positions, so the time that is
measured is the server's own. A delay in each decode step stands in for a real model's work.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import functools
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import torch

from benchmarks.costly_requests import CONTEXT, TOKEN, CostlyRequest, cases, with_schema
from benchmarks.harness import (
    KVRELAY,
    MODEL,
    NO_SPECULATION,
    Server,
    new_parser,
    print_table,
    running,
)
from benchmarks.random_llama import SHAPES, write_model
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import COUNT
from kvrelay.common.model.files import find_model, read_json
from kvrelay.common.net.http import HEADERS_TIMEOUT_S

_PARTS = ("limits", "choices", "schemas")
_STEP_S = 0.02
_SLOW_STEP_S = 0.2  # For counting steps: long enough that time outside the steps adds few.
_TIMEOUT_S = 120
_LEFT = "left"  # In place of a status: the sender stopped waiting.


class Cluster:
    """The cluster under test, as a client and its operator see it."""

    def __init__(self, server: Server) -> None:
        self._url = urlsplit(server.url)
        self.http = httpx.AsyncClient(base_url=server.url, trust_env=False, timeout=_TIMEOUT_S)
        serve = psutil.Process(server.pid)
        self._router = next(
            process
            for process in (*serve.children(recursive=True), serve)
            for each in process.net_connections()
            if each.status == psutil.CONN_LISTEN and each.laddr.port == self._url.port
        )

    def router_bytes(self) -> int:
        return self._router.memory_info().rss

    async def pace(self, step_s: float) -> None:
        """Add `step_s` to each step of the decode worker. With 0, remove the delay."""
        path = "/workers/decode-0/faults"
        (await self.http.delete(path)).raise_for_status()
        if step_s:
            fault = {"point": "step", "action": "delay", "delay_s": step_s}
            lasting = {"times": 1 << 30, "lifetime_s": 600}
            (await self.http.post(path, json=fault | lasting)).raise_for_status()

    async def wait_until_idle(self) -> None:
        async with asyncio.timeout(_TIMEOUT_S):
            while True:
                state = (await self.http.get("/cluster")).json()
                busy = (worker["running"] + worker["waiting"] for worker in state["workers"])
                if not state["router"]["requests"] and not any(busy):
                    return
                await asyncio.sleep(0.1)

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        return await asyncio.open_connection(self._url.hostname, self._url.port)

    async def send(self, path: str, body: bytes) -> tuple[int, bytes]:
        """Returns the status and the reply's first bytes. httpx would be the bottleneck here."""
        reader, writer = await self.connect()
        head = (
            f"POST {path} HTTP/1.1\r\nHost: {self._url.netloc}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        try:
            writer.write(head.encode())
            for start in range(0, len(body), 1 << 18):
                writer.write(body[start : start + (1 << 18)])
                await writer.drain()
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            left = int(headers.partition(b"content-length:")[2].split()[0])
            first = await reader.readexactly(min(left, 1 << 16))
            left -= len(first)
            while left:
                left -= len(await reader.readexactly(min(left, 1 << 16)))
            return int(headers.split()[1]), first
        finally:
            writer.transport.abort()

    @contextlib.asynccontextmanager
    async def stream(self, **fields: object) -> AsyncIterator[list[float]]:
        """Yields, once the first token has come, a list that gains each token's arrival time."""
        body = {"prompt": [TOKEN], "max_tokens": 50_000, "ignore_eos": True, "stream": True}
        times_s: list[float] = []

        async def read() -> None:
            async with self.http.stream("POST", "/v1/completions", json=body | fields) as reply:
                reply.raise_for_status()
                async for line in reply.aiter_lines():
                    if line.startswith('data: {"error"'):
                        raise RuntimeError(f"a stream failed: {line}")
                    if line.startswith("data: {"):
                        times_s.append(time.perf_counter())

        async with asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(read())
            await _until_more(times_s, 0)
            yield times_s
            reading.cancel()


async def _until_more(times_s: list[float], count: int) -> None:
    async with asyncio.timeout(_TIMEOUT_S):
        while len(times_s) <= count:
            await asyncio.sleep(0.002)


@dataclasses.dataclass
class Interference:
    """What a costly request did to another client's stream and to the router's memory."""

    pause_s: float = 0  # The longest gap between two tokens of the other client's stream.
    peak_bytes: int = 0  # The router's peak resident memory.

    def cells(self, idle_bytes: int) -> list[str]:
        return [f"{self.pause_s:.2f} s", f"{(self.peak_bytes - idle_bytes) / 1e6:.0f} MB"]


@contextlib.asynccontextmanager
async def watched(cluster: Cluster) -> AsyncIterator[Interference]:
    """Run another client's stream during the block, and fill in the yielded `Interference`."""
    interference = Interference()

    async def sample() -> None:
        while True:
            interference.peak_bytes = max(interference.peak_bytes, cluster.router_bytes())
            await asyncio.sleep(0.005)

    await cluster.pace(_STEP_S)
    async with cluster.stream() as times_s:
        sampling = asyncio.create_task(sample())
        yield interference
        await _until_more(times_s, len(times_s) + 10)  # Cleaning up may pause the stream too.
        sampling.cancel()
    interference.pause_s = max(later - earlier for earlier, later in pairwise(times_s))
    await cluster.wait_until_idle()


async def send_case(cluster: Cluster, case: CostlyRequest, patience_s: float) -> str:
    """Returns the statuses. A request that takes longer than `patience_s` is abandoned."""

    async def send(body: bytes) -> int | str:
        try:
            status, reply = await asyncio.wait_for(cluster.send(case.path, body), patience_s)
        except TimeoutError:
            return _LEFT
        if status != case.status and not (status == 429 and len(case.bodies) > 1):
            return f"**{status}, not {case.status}**: {reply[:200]!r}"
        return status

    statuses = Counter(await asyncio.gather(*map(send, case.bodies)))
    return ", ".join(f"{status}" + f" (x{n})" * (n > 1) for status, n in statuses.items())


async def hold_headers(cluster: Cluster, count: int) -> str:
    async def hold() -> None:
        reader, writer = await cluster.connect()
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            writer.write(b"POST /v1/completions HTTP/1.1\r\nPadding: " + b"x" * 60_000)
            await reader.read()

    async with asyncio.timeout(3 * HEADERS_TIMEOUT_S):
        await asyncio.gather(*(hold() for _ in range(count)))
    return f"closed (x{count})"


async def measure_limits(cluster: Cluster, args: argparse.Namespace) -> list[list[str]]:
    async with watched(cluster) as quiet:
        await asyncio.sleep(1)
    idle_bytes = quiet.peak_bytes
    rows = [["nothing", "", "", *quiet.cells(idle_bytes)]]
    work = [
        (case.name, functools.partial(send_case, cluster, case, args.patience)) for case in cases()
    ]
    work.append(("headers: never finished", functools.partial(hold_headers, cluster, 500)))
    for name, send in work:
        if name.startswith(tuple(args.inputs)):
            async with watched(cluster) as interference:
                started_s = time.perf_counter()
                answer = await send()
                took_s = time.perf_counter() - started_s
            rows.append([name, answer, f"{took_s:.1f} s", *interference.cells(idle_bytes)])
            print(*rows[-1], sep=", ", file=sys.stderr)
    return rows


async def count_steps_beside(cluster: Cluster, n: int) -> int:
    """Count the steps until a small request's first token, beside a request with `n` choices.

    A stream that started earlier gets one token in each step, so its tokens count the steps.
    """
    await cluster.pace(_SLOW_STEP_S)
    async with cluster.stream() as steps_s, cluster.stream(n=n, max_tokens=1000):
        await _until_more(steps_s, len(steps_s) + 10)  # All the choices have reached the worker.
        sent_s = time.perf_counter()
        async with cluster.stream(prompt=[TOKEN + 1] * 4, max_tokens=4) as own_s:
            await _until_more(steps_s, len(steps_s))
    await cluster.wait_until_idle()
    # The two streams' tokens of one step may come in either order.
    return sum(sent_s < at_s < own_s[0] + _SLOW_STEP_S / 2 for at_s in steps_s)


async def time_new_schemas(cluster: Cluster, count: int) -> tuple[int, float]:
    """Returns how many replies fit their schemas, and the time until the last reply."""

    async def fits(number: int) -> bool:
        names = [f"a{number}", f"b{number}"]
        body = {"prompt": "Answer:", **with_schema({"enum": names})}
        status, reply = await cluster.send("/v1/completions", json.dumps(body).encode())
        return status == 200 and json.loads(json.loads(reply)["choices"][0]["text"]) in names

    await cluster.pace(0)
    started_s = time.perf_counter()
    async with asyncio.timeout(_TIMEOUT_S):
        outcomes = await asyncio.gather(*map(fits, range(count)))
    return sum(outcomes), time.perf_counter() - started_s


async def measure(server: Server, args: argparse.Namespace) -> None:
    cluster = Cluster(server)
    async with cluster.http:
        if "schemas" in args.parts:
            passed, took_s = await time_new_schemas(cluster, args.schemas)
            row = [f"{args.schemas}", f"{passed}", f"{took_s:.1f} s"]
            print_table(["New schemas at once", "Succeeded", "Within (target 5 s)"], [row])
        if "limits" in args.parts:
            headings = ["One client sends", "Answer", "After"]
            headings += ["Another's longest pause (target 0.25 s)", "Router growth (target 300 MB)"]
            print_table(headings, await measure_limits(cluster, args))
        if "choices" in args.parts:
            row = [f"n={args.n}", f"{await count_steps_beside(cluster, args.n)}"]
            print_table(["A request beside", "Steps to its first token (target 5)"], [row])


def write_long_model(folder: Path) -> None:
    source = find_model(MODEL, None)
    vocabulary = read_json(source / "config.json")["vocab_size"]
    shape = dataclasses.replace(SHAPES["tiny"], vocabulary=vocabulary)
    write_model(shape, CONTEXT, folder, torch.device("cpu"))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)


def main() -> None:
    parser, count = new_parser(__doc__), flag_type(COUNT)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="to measure")
    parser.add_argument("--inputs", nargs="+", default=[""], help="how the inputs' names begin")
    parser.add_argument("--patience", type=count, default=20, help="seconds to wait for a reply")
    parser.add_argument("--n", type=count, default=128, help="choices of the large request")
    parser.add_argument("--schemas", type=count, default=300, help="new schemas to send at once")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_long_model(Path(folder))
        flags = ["--enable-fault-injection", "--max-total-tokens", 2 * CONTEXT]
        with running([KVRELAY, "serve", folder, *NO_SPECULATION, *flags], "/ready") as server:
            asyncio.run(measure(server, args))


if __name__ == "__main__":
    main()
