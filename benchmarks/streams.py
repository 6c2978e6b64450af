"""Measures the router alone: how many streams it holds open, and its CPU time per token.

The router's only worker is a fake that has no model. The cost per token is measured for short and
for tenfold outputs of each kind: a completion, and a chat's answer, thoughts and tool call.
"""

import argparse
import asyncio
import os
import random
import resource
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median
from typing import Any

import grpc
import psutil
import tokenizers

from benchmarks.harness import KVRELAY, MODEL, Server, new_parser, print_table, running, word_ids
from benchmarks.light_client import RecordedStream, open_stream
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import COUNT, LOOPBACK, ModelSettings, number
from kvrelay.common.model.files import find_model
from kvrelay.common.model.source import open_model
from kvrelay.common.net.rpc import SERVER_OPTIONS, add_server_port
from kvrelay.common.security.secret_file import machine_secret
from kvrelay.proto import worker_pb2 as pb
from kvrelay.proto.handoff_pb2 import KVSpec, Peer
from kvrelay.proto.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from kvrelay.storage.model_fingerprint import model_fingerprint
from kvrelay.transfer.pairing import PROTOCOL_VERSION

_STEP_TIMEOUT_S = 120
_SPARE_FILES = 256
_CHAT_PATH = "/v1/chat/completions"
_CHAT = {"messages": [{"role": "user", "content": "Write."}]}
_TOOL = {"function": {"name": "save", "parameters": {"properties": {"text": {"type": "string"}}}}}


@dataclass(frozen=True)
class OutputKind:
    """A request, and the text around the random words that puts them in one part of the reply."""

    name: str
    path: str
    fields: dict[str, Any]
    words_in: Callable[[Any], str]  # Finds the words in a chunk's choice.
    opener: str = ""
    closer: str = ""


def _arguments_in(choice: Any) -> str:
    return "".join(call["function"]["arguments"] for call in choice["delta"].get("tool_calls", []))


COMPLETION = OutputKind("completion", "/v1/completions", {"prompt": "Write."}, lambda c: c["text"])
OUTPUT_KINDS = (
    COMPLETION,
    OutputKind("chat answer", _CHAT_PATH, _CHAT, lambda choice: choice["delta"]["content"]),
    OutputKind(
        "thoughts",
        _CHAT_PATH,
        _CHAT,
        lambda choice: choice["delta"].get("reasoning", ""),
        "<think>",
        "</think>",
    ),
    OutputKind(
        "call's arguments",
        _CHAT_PATH,
        _CHAT | {"tools": [_TOOL]},
        _arguments_in,
        '<tool_call>{"name": "save", "arguments": {"text":"',
        '"}}</tool_call>',
    ),
)


class FakeDecodeWorker(WorkerServicer):
    """A decode worker with no model. Each call of `step` gives every request a random word."""

    def __init__(self) -> None:
        spec = KVSpec(
            model=model_fingerprint(open_model(ModelSettings(MODEL)).config),
            page_size=16,
            protocol_version=PROTOCOL_VERSION,
        )
        self._peer = Peer(incarnation="stand-in", spec=spec)
        self._rng, self.words = random.Random(0), word_ids()
        self._tokenizer = tokenizers.Tokenizer.from_file(
            str(find_model(MODEL, None) / "tokenizer.json")
        )
        self.jobs: list[asyncio.Queue[pb.Update]] = []

    async def GetState(self, request: pb.StateRequest, context: Any) -> pb.State:
        pages = pb.PoolPages(total=1 << 30, free=1 << 30)
        return pb.State(role="decode", peer=self._peer, pages=pages, running=len(self.jobs))

    async def Run(self, request: pb.Job, context: Any) -> AsyncIterator[pb.Update]:
        yield pb.Update(accepted=pb.Accepted(output_limit=request.sampling_params.max_new_tokens))
        updates: asyncio.Queue[pb.Update] = asyncio.Queue(1)
        self.jobs.append(updates)
        try:
            while True:
                yield (update := await updates.get())
                if update.tokens.finish_reason:
                    return
        finally:
            self.jobs.remove(updates)

    def step(self, text: str, finish_reason: str) -> None:
        """`text` comes before the word, or in the last step after the word."""
        extra = self._tokenizer.encode(text).ids if text else []
        for updates in self.jobs:
            word = self._rng.choice(self.words)
            token_ids = [word, *extra] if finish_reason else [*extra, word]
            tokens = pb.Tokens(token_ids=token_ids, finish_reason=finish_reason)
            updates.put_nowait(pb.Update(tokens=tokens))


@dataclass(frozen=True)
class RouterCost:
    """The router's CPU time for each token, and its resident memory with all streams open."""

    cpu_s_per_token: float
    rss_bytes: int


async def measure(
    router: Server, worker: FakeDecodeWorker, kind: OutputKind, num_streams: int, num_tokens: int
) -> RouterCost:
    """Stream `num_tokens` on each of `num_streams`, and return what that cost the router.

    Every stream gets a token before any gets its next, so all are open at once and no chunk holds
    two tokens. A stream's first and last tokens are not counted, because their fixed cost would
    make long outputs look cheap.
    """
    body = {"model": MODEL, "max_tokens": num_tokens + 2, **kind.fields}
    process, streams = psutil.Process(router.pid), list[RecordedStream]()

    def check_open() -> None:
        for stream in (stream for stream in streams if stream.closed.is_set()):
            raise SystemExit(f"a stream ended early, after {len(stream.chunks())} chunks")

    async def step(text: str = "", finish_reason: str = "") -> None:
        check_open()
        for stream in streams:
            stream.progressed.clear()
        worker.step(text, finish_reason)
        async with asyncio.timeout(_STEP_TIMEOUT_S):
            for stream in streams:
                await (stream.closed if finish_reason else stream.progressed).wait()

    async with asyncio.timeout(_STEP_TIMEOUT_S):
        streams += [await open_stream(router.url, body, kind.path) for _ in range(num_streams)]
        while len(worker.jobs) < num_streams:
            check_open()
            await asyncio.sleep(0.05)
    await step(kind.opener)
    before_s = sum(process.cpu_times()[:2])
    for _ in range(num_tokens):
        await step()
    used_s, rss_bytes = sum(process.cpu_times()[:2]) - before_s, process.memory_info().rss
    await step(kind.closer, "length")
    for stream in streams:
        text = "".join(kind.words_in(c) for _, chunk in stream.chunks() for c in chunk["choices"])
        if (words := text.count(" ")) != num_tokens + 2:
            raise SystemExit(f"a stream had {words} words, not {num_tokens + 2}")
    return RouterCost(used_s / (num_streams * num_tokens), rss_bytes)


async def compare_lengths(
    router: Server, worker: FakeDecodeWorker, kind: OutputKind, args: argparse.Namespace
) -> list[list[str]]:
    lengths = args.output_tokens, 10 * args.output_tokens
    await measure(router, worker, kind, args.streams, args.output_tokens)  # Warm-up.
    rounds = [
        [(await measure(router, worker, kind, args.streams, n)).cpu_s_per_token for n in lengths]
        for _ in range(args.rounds)
    ]
    short_s, long_s = map(median, zip(*rounds, strict=True))
    if not short_s:
        raise SystemExit("the router's CPU time was too short to read. Ask for longer outputs.")
    return [
        [_cost_label(kind, args.streams, lengths[0]), f"{short_s * 1e6:.0f} µs"],
        [_cost_label(kind, args.streams, lengths[1]), f"{long_s * 1e6:.0f} µs"],
        ["Ratio of the two (target: flat)", f"{long_s / short_s:.2f}x"],
    ]


def _cost_label(kind: OutputKind, num_streams: int, num_tokens: int) -> str:
    return f"CPU time per token, {num_streams:,} streams of {num_tokens:,} tokens: {kind.name}"


async def compare(
    router: Server, worker: FakeDecodeWorker, args: argparse.Namespace
) -> list[list[str]]:
    rows = []
    for kind in OUTPUT_KINDS:
        rows += await compare_lengths(router, worker, kind, args)
    held = await measure(router, worker, COMPLETION, args.open_streams, args.open_tokens)
    label = _cost_label(COMPLETION, args.open_streams, args.open_tokens)
    return [
        *rows,
        ["Streams open at once, all completed (target 1,000)", f"{args.open_streams:,}"],
        [label, f"{held.cpu_s_per_token * 1e6:.0f} µs"],
        ["Resident memory with those open", f"{held.rss_bytes / 1e6:.0f} MB"],
    ]


async def run(args: argparse.Namespace) -> list[list[str]]:
    worker = FakeDecodeWorker()  # type: ignore[abstract]  # Its other calls answer UNIMPLEMENTED.
    server = grpc.aio.server(options=SERVER_OPTIONS)
    add_WorkerServicer_to_server(worker, server)
    secret = os.environ.get("KVRELAY_CLUSTER_SECRET") or machine_secret()  # As the router does.
    address = f"{LOOPBACK}:{add_server_port(server, f'{LOOPBACK}:0', secret)}"
    await server.start()
    command: list[object] = [KVRELAY.with_name("kvrelay-router"), MODEL, "--decode", address]
    with ExitStack() as stack:
        try:
            # On a thread, since the worker must answer for the router to get ready.
            router = await asyncio.to_thread(stack.enter_context, running(command, "/ready"))
            # Raise the limit on open files only now, so that the router inherits a user's usual
            # limit.
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            wanted = max(soft, args.open_streams + _SPARE_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return await compare(router, worker, args)
        finally:
            await server.stop(None)


def main() -> None:
    parser, count = new_parser(__doc__), flag_type(COUNT)
    length = flag_type(number(int, 1, 800))  # Ten times this fits the model's context.
    parser.add_argument("--open-streams", type=count, default=1000, help="to hold at once")
    parser.add_argument("--open-tokens", type=length, default=16, help="for each of those")
    parser.add_argument("--streams", type=count, default=16, help="for the cost per token")
    parser.add_argument("--output-tokens", type=length, default=200, help="and ten times as many")
    parser.add_argument("--rounds", type=count, default=3, help="the median round is reported")
    print_table(["The router", "Measured"], asyncio.run(run(parser.parse_args())))


if __name__ == "__main__":
    main()
