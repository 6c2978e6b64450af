"""The load of a drill: a few seeded requests that are sent over and over, and their replies."""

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

PROMPT_TOKENS = 300  # Long enough to need more than one prefill chunk on a CPU.
OUTPUT_TOKENS = 96
# The sampling parameters of each *kind* of request. A kind also fixes the prompt and the seed, so
# all requests of one kind must get the same tokens.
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
    """One request of a drill, and what came back. Times are from `time.monotonic`."""

    id: str
    kind: int
    salt: str
    start_s: float = field(default_factory=time.monotonic)
    end_s: float | None = None
    arrivals_s: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    # The prompt and completion token counts, once the request has finished.
    usage: tuple[int, int] | None = None
    error: str | None = None
    # The drill ends the request early on purpose, so it does not count as lost.
    is_cut_short: bool = False

    @property
    def longest_gap_s(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.arrivals_s)), default=0)


class DrillTraffic:
    """Sends a drill's requests, and keeps a record of each.

    By default each request has its own cache salt, so that no cache hit can skip the prefill or the
    transfer that the drill is testing.
    """

    def __init__(self, endpoint: EndpointClient, prefix: str) -> None:
        self.prefix = prefix
        self.requests: list[DrillRequest] = []
        self.preferred: Sequence[str] = ()  # The workers that new requests ask the router for.
        self._endpoint = endpoint
        self._numbers = count()
        self._clients: list[asyncio.Task[None]] = []
        self._running = False

    def new(self, kind: int, *, salt: str | None = None, tag: str = "") -> DrillRequest:
        """Make and record a request, without sending it. `tag` becomes part of its id."""
        request_id = f"{self.prefix}{tag}{next(self._numbers)}"
        self.requests.append(DrillRequest(request_id, kind, salt or request_id))
        return self.requests[-1]

    async def send(
        self,
        request: DrillRequest,
        *,
        via: EndpointClient | None = None,
        should_disconnect: Callable[[], object] = lambda: False,
    ) -> DrillRequest:
        """Stream a request, through `via` if given, until it ends or `should_disconnect()`."""
        body: dict[str, Any] = {
            "prompt": prompt_of(request.kind),
            "max_tokens": OUTPUT_TOKENS,
            "seed": request.kind,
            "cache_salt": request.salt,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream_options": {"include_usage": True},
            **_SAMPLING[request.kind % NUM_KINDS],
        }
        headers = {"x-request-id": request.id, "x-kvrelay-prefer": ",".join(self.preferred)}
        chunks = (via or self._endpoint).stream("/v1/completions", body, headers)
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    for choice in chunk["choices"]:
                        request.arrivals_s.append(time.monotonic())
                        request.tokens += choice["token_ids"]
                        request.text += choice["text"]
                    if usage := chunk.get("usage"):
                        request.usage = usage["prompt_tokens"], usage["completion_tokens"]
                    if should_disconnect():
                        break
        except KvrelayError as error:
            request.error = str(error)
        finally:
            request.end_s = time.monotonic()
        return request

    def start(self) -> None:
        """Start the steady load: for each kind, a client that sends one request after another."""
        if not self._running:
            self._running = True
            self._clients = [asyncio.create_task(self._client(kind)) for kind in range(NUM_KINDS)]

    async def finish(self, timeout_s: float) -> None:
        """Stop the steady load, and wait up to `timeout_s` for the requests in flight."""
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
