"""llama.cpp's `llama-server`, through its native /completion."""

import asyncio
import contextlib
import json
import re
from typing import Any, Self

from msgspec import Struct

from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.worker_state import WorkerTotals
from kvrelay.router.workers.http.client import Json, NoRouteError, ServerClient
from kvrelay.router.workers.http.engines.base import (
    Count,
    EventParser,
    ModelCard,
    Positive,
    ServerInfo,
    ServerLoad,
    TokenId,
    unsupported_field,
)
from kvrelay.router.workers.http.engines.metrics import scrape
from kvrelay.router.workers.http.engines.withheld_tokens import recover_tokens
from kvrelay.router.workers.http.expected_model import ExpectedModel
from kvrelay.router.workers.http.token_request import TokenRequest
from kvrelay.router.workers.job import TokenUpdate

_PAGE_SIZE = 16  # llama.cpp has no pages, so this only sets the unit in which the router counts.
_RANDOM_SEED = 2**32 - 1
# llama-server never sends last tokens that end within a character. With this many more tokens, the
# character is whole, and the router ends the output at its limit.
_EXTRA_TOKENS = 3
_UNLIKELY_TEXT = "\U0010ffff\uffff"  # Unicode reserves both as noncharacters.
_GBNF_PART = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*')
_GBNF_CHARACTER = re.compile(r"\\x00|\\u0000|\\U00000000|\\?.", re.DOTALL)
_NUL_SPELLINGS = {"\0", r"\x00", r"\u0000", r"\U00000000"}
_LOAD_METRICS = (
    "llamacpp:requests_processing",
    "llamacpp:requests_deferred",
    "llamacpp:prompt_tokens_total",
    "llamacpp:n_decode_total",
)


class _SlotSettings(Struct):
    n_ctx: Positive


class _Props(Struct):
    model_path: str
    total_slots: Positive
    default_generation_settings: _SlotSettings
    build_info: str = ""
    media_marker: str = ""  # Random, and drawn at each start.
    endpoint_metrics: bool = False


class _Slot(Struct):
    is_processing: bool
    # `read_load` hashes the remaining fields, which change whenever the slot computes.
    id_task: int = 0
    n_prompt_tokens_processed: int = 0
    next_token: Any = None  # Counts the slot's output. Its shape differs between builds.


class _Detokenized(Struct):
    content: str


class _PromptProgress(Struct):
    cache: Count


class _Event(Struct):
    tokens: list[TokenId] = []
    content: str = ""
    tokens_predicted: Count = 0
    stop: bool = False
    stop_type: str = ""
    prompt_progress: _PromptProgress | None = None
    error: dict[str, Any] | None = None


class LlamaServer:
    """`Engine` documents the methods."""

    name = "llama-server"
    generate_path = "/completion"
    penalizes_prompt = True

    def __init__(
        self, client: ServerClient, model: ExpectedModel, card: ModelCard, props: _Props
    ) -> None:
        self._client = client
        self._model = model
        self._props = props
        context_length = props.default_generation_settings.n_ctx
        self.info = ServerInfo(
            version=props.build_info,
            process_id=props.media_marker,
            model_name=card.id,
            model_path=props.model_path,
            weights=props.model_path,
            context_length=context_length,
            cache_tokens=props.total_slots * context_length,
            page_size=_PAGE_SIZE,
        )

    @classmethod
    async def connect(cls, client: ServerClient, model: ExpectedModel, card: ModelCard) -> Self:
        await asyncio.to_thread(lambda: model.tokens_by_bytes)  # For `recover_tokens`.
        return cls(client, model, card, await client.call_json(_Props, "/props"))

    async def is_unchanged(self) -> bool:
        return await self._client.call_json(_Props, "/props") == self._props

    async def read_load(self) -> ServerLoad:
        if self._props.endpoint_metrics:
            metrics = await scrape(self._client, _LOAD_METRICS)
            running, waiting, prompt, steps = (int(metrics.total(name)) for name in _LOAD_METRICS)
            return ServerLoad(running, waiting, 0, steps, WorkerTotals(prefill_tokens=prompt))
        with contextlib.suppress(NoRouteError):
            slots = await self._client.call_json(list[_Slot], "/slots")
            running = sum(slot.is_processing for slot in slots)
            return ServerLoad(running, work_counter=hash(repr(slots)))
        return ServerLoad()

    async def detokenize(self, token_ids: list[int]) -> str:
        body = {"tokens": token_ids}
        return (await self._client.call_json(_Detokenized, "/detokenize", body)).content

    async def flush_cache(self) -> None:
        raise InvalidRequestError(
            f"{self._client.worker_id} cannot flush its cache: llama-server has no route for that"
        )

    def request_body(self, request: TokenRequest) -> Json:
        self._check(request)
        params = request.params
        body = {
            "prompt": request.prompt_ids,
            "stream": True,
            "return_progress": True,
            "response_fields": ["stop", "stop_type"],  # The last event would repeat the prompt.
            # llama-server has no cache salts, so teams are kept apart by using no cache at all.
            "cache_prompt": not request.router_has_teams,
            "n_predict": request.max_tokens + _EXTRA_TOKENS,
            "stop": [_UNLIKELY_TEXT],  # With no stop string, the server's own would apply.
            "ignore_eos": params.ignores_eos,
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            "temperature": params.temperature,
            "top_k": params.top_k,
            "top_p": params.top_p,
            "min_p": params.min_p,
            "repeat_penalty": params.repetition_penalty,
            "repeat_last_n": 0 if params.repetition_penalty == 1 else self.info.context_length,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "dynatemp_range": 0,
            "mirostat": 0,
            "logit_bias": list(params.logit_bias.items()),
            "seed": request.seed % _RANDOM_SEED,
        }
        if constraint := params.plain_constraint:
            is_schema = constraint.kind == "json"
            key = "json_schema" if is_schema else "grammar"
            body[key] = json.loads(constraint.text) if is_schema else constraint.text
        return body

    def event_parser(self, request: TokenRequest) -> EventParser:
        client, num_predicted, cached_tokens = self._client, 0, 0

        def parse(data: bytes) -> TokenUpdate:
            nonlocal num_predicted, cached_tokens
            event = client.decode(_Event, data)
            if event.error:
                raise client.error_from(event.error.get("code"), event.error)
            if event.prompt_progress:  # A progress event's token id is a placeholder, not output.
                cached_tokens = event.prompt_progress.cache
                return TokenUpdate(())
            if event.stop:
                return TokenUpdate((), "length" if event.stop_type == "limit" else "stop")
            token_ids, count = event.tokens, event.tokens_predicted - num_predicted
            num_predicted = event.tokens_predicted
            if token_ids and count > len(token_ids):
                token_ids = recover_tokens(self._model, event.content, token_ids[-1], count)
            return TokenUpdate(token_ids, cached_tokens=cached_tokens)

        return parse

    def _check(self, request: TokenRequest) -> None:
        params, constraint = request.params, request.params.plain_constraint
        counts_prompt = "llama-server would count the prompt's tokens too"
        for param, is_used, cause in (
            (
                "logprobs",
                params.top_logprobs is not None,
                "llama-server omits some tokens' logprobs",
            ),
            ("min_tokens", params.min_tokens, "llama-server has no such setting"),
            (
                "cache_salt",
                request.cache_salt and not request.router_has_teams,
                "llama-server shares its cache among all requests",
            ),
            ("priority", request.priority, "llama-server has no such setting"),
            ("frequency_penalty", params.frequency_penalty, counts_prompt),
            ("presence_penalty", params.presence_penalty, counts_prompt),
            (
                params.grammar_field,
                params.grammar and (not constraint or constraint.kind == "regex"),
                "llama-server takes only a JSON schema, choices or GBNF, without tools or thoughts",
            ),
            (
                params.grammar_field,
                constraint and constraint.kind == "gbnf" and _needs_nul(constraint.text),
                "llama-server crashes when a grammar needs the character NUL",
            ),
        ):
            if is_used:
                raise unsupported_field(self._client, param, cause)


def _needs_nul(gbnf: str) -> bool:
    """Whether a string of the grammar has NUL, or a character class has nothing else."""
    for part in _GBNF_PART.findall(gbnf):
        characters = set(_GBNF_CHARACTER.findall(part[1:-1]))
        allows_others = part[0] == "[" and characters - _NUL_SPELLINGS
        if part[0] != "#" and characters & _NUL_SPELLINGS and not allows_others:
            return True
    return False
