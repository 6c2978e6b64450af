"""The requests of a drill: a few seeded ones, sent over and over, and what came back."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import Any

from kvrelay.common.errors import KvrelayError
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.load.synthetic import TOKEN_IDS

PROMPT_TOKENS = 300  # More than one chunk on a CPU.
OUTPUT_TOKENS = 96
_SAMPLING: list[dict[str, float]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.95},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 1, "frequency_penalty": 0.5, "presence_penalty": 0.5},
]
NUM_KINDS = len(_SAMPLING)


def prompt_of(kind: int) -> list[int]:
    return random.Random(kind).choices(TOKEN_IDS, k=PROMPT_TOKENS)


@dataclass
class DrillRequest:
    """One request. Times are `time.monotonic`'s."""

    id: str
    kind: int
    salt: str
    start_s: float = field(default_factory=time.monotonic)
    end_s: float | None = None
    arrivals_s: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    usage: tuple[int, int] | None = None
    error: str | None = None
    doomed: bool = False  # The drill itself cuts it short.

    @property
    def longest_gap_s(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.arrivals_s)), default=0)


class DrillTraffic:
    """Each request has a salt of its own, so that no cache hides a path from the drill."""

    def __init__(self, endpoint: EndpointClient, prefix: str) -> None:
        self.prefix = prefix
        self.exchanges: list[DrillRequest] = []
        self.preferred: Sequence[str] = ()  # The workers that new requests ask for.
        self._endpoint = endpoint
        self._numbers = count()
        self._clients: list[asyncio.Task[None]] = []
        self._running = False

    def new(self, kind: int, *, salt: str | None = None, tag: str = "") -> DrillRequest:
        request_id = f"{self.prefix}{tag}{next(self._numbers)}"
        self.exchanges.append(DrillRequest(request_id, kind, salt or request_id))
        return self.exchanges[-1]

    async def send(
        self,
        exchange: DrillRequest,
        *,
        via: EndpointClient | None = None,
        leave: Callable[[], object] = lambda: False,
    ) -> DrillRequest:
        """`leave` is asked after each token."""
        body: dict[str, Any] = {
            "prompt": prompt_of(exchange.kind),
            "max_tokens": OUTPUT_TOKENS,
            "seed": exchange.kind,
            "cache_salt": exchange.salt,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream_options": {"include_usage": True},
            **_SAMPLING[exchange.kind % NUM_KINDS],
        }
        headers = {"x-request-id": exchange.id, "x-kvrelay-prefer": ",".join(self.preferred)}
        chunks = (via or self._endpoint).stream("/v1/completions", body, headers)
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    for choice in chunk["choices"]:
                        exchange.arrivals_s.append(time.monotonic())
                        exchange.tokens += choice["token_ids"]
                        exchange.text += choice["text"]
                    if usage := chunk.get("usage"):
                        exchange.usage = usage["prompt_tokens"], usage["completion_tokens"]
                    if leave():
                        break
        except KvrelayError as error:
            exchange.error = str(error)
        finally:
            exchange.end_s = time.monotonic()
        return exchange

    def start(self) -> None:
        """Starts a client for each kind of request."""
        if not self._running:
            self._running = True
            self._clients = [asyncio.create_task(self._client(kind)) for kind in range(NUM_KINDS)]

    async def finish(self, timeout_s: float) -> None:
        """Sends no more, and waits for those in flight."""
        self._running = False
        if self._clients:
            try:
                await asyncio.wait(self._clients, timeout=timeout_s)
            finally:
                for client in self._clients:
                    client.cancel()
                await asyncio.wait(self._clients)

    async def _client(self, kind: int) -> None:
        while self._running:
            if (await self.send(self.new(kind))).error:
                await asyncio.sleep(0.5)
