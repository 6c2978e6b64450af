"""The `Engine` protocol: the routes and the JSON in which the engines' servers differ."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Protocol

from msgspec import Meta, Struct

from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.worker_state import WorkerTotals
from kvrelay.router.workers.http.client import Json, ServerClient
from kvrelay.router.workers.http.token_request import TokenRequest
from kvrelay.router.workers.job import TokenUpdate

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Count = Annotated[int, Meta(ge=0, lt=2**62)]
Positive = Annotated[int, Meta(ge=1, lt=2**62)]

# Turns the JSON of a stream's next event into an update, which may have no tokens. Raises a
# `KvrelayError` for an event that reports an error.
EventParser = Callable[[bytes], TokenUpdate]


@dataclass(frozen=True)
class ServerInfo:
    """What stays the same while a server's process runs."""

    version: str
    process_id: str  # Any text that differs after a restart. Empty if the server tells nothing.
    model_name: str  # The name by which the server's own clients ask for the model.
    model_path: str  # Where the server loaded the model from.
    weights: str  # Servers of one engine continue each other's jobs only if this is equal.
    context_length: int
    cache_tokens: int
    page_size: int
    dtype: str = ""
    quantization: str = ""
    kv_dtype: str = ""


@dataclass(frozen=True)
class ServerLoad:
    """A server's metrics, which count the requests of all its clients."""

    running: int = 0
    waiting: int = 0
    held_tokens: int = 0  # The part of the KV cache that running requests hold.
    work_counter: float = 0  # Any number that changes whenever the server computes.
    totals: WorkerTotals = field(default_factory=WorkerTotals)


class Engine(Protocol):
    """One server process, in its engine's dialect. Calls raise a `KvrelayError`."""

    name: str  # As `GET /cluster` shows it.
    generate_path: str  # The route to which `request_body` is posted.
    penalizes_prompt: bool  # Whether the repetition penalty covers the prompt's tokens too.
    info: ServerInfo

    async def is_unchanged(self) -> bool:
        """The health poll: whether `info` still holds. It must not wait for the server's step."""

    async def read_load(self) -> ServerLoad: ...

    async def detokenize(self, token_ids: list[int]) -> str:
        """The tokens' text, with the special tokens."""

    async def flush_cache(self) -> None: ...

    def request_body(self, request: TokenRequest) -> Json:
        """The body of a streamed request. Raises for a field that the server cannot honour.

        The body must set every sampling field, so that none of the server's defaults applies.
        """

    def event_parser(self, request: TokenRequest) -> EventParser: ...


class ModelCard(Struct):
    """An entry of `GET /v1/models`."""

    id: str
    owned_by: str = ""
    root: str | None = None
    max_model_len: Positive | None = None


class _ModelList(Struct):
    data: Annotated[list[ModelCard], Meta(min_length=1)]


async def list_models(client: ServerClient) -> list[ModelCard]:
    """The server's model, followed by any LoRA adapters."""
    return (await client.call_json(_ModelList, "/v1/models")).data


def unsupported_field(client: ServerClient, param: str, cause: str) -> InvalidRequestError:
    """The refusal of a request's field. The router then tries its other workers."""
    return InvalidRequestError(f"{param}: {client.worker_id} cannot honour it, as {cause}", param)
