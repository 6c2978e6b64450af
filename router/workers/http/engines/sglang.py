"""SGLang's server, through its native /generate."""

import math
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, Self

from msgspec import Struct

from kvrelay.common.errors import ContextLengthError, InvalidRequestError
from kvrelay.common.worker_state import WorkerTotals
from kvrelay.router.workers.http.client import BadReplyError, Json, ServerClient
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
from kvrelay.router.workers.http.expected_model import ExpectedModel
from kvrelay.router.workers.http.token_request import TokenRequest
from kvrelay.router.workers.job import TokenLogprob, TokenUpdate

_CONSTRAINT_KEYS = {"json": "json_schema", "regex": "regex", "gbnf": "ebnf"}
_ROOM_AFTER_LONGEST_PROMPT = 5  # The output tokens that fit after `max_req_input_len`.

_Entry = tuple[float | None, TokenId, str | None]  # A logprob, its token, and the token's text.


class _Settings(Struct):
    """The part of /server_info that matters here. Most fields are the server's flags."""

    version: str
    max_req_input_len: Positive
    max_total_num_tokens: Positive
    page_size: Positive | None = None
    dp_size: Positive = 1
    dtype: str = ""
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    revision: str | None = None
    random_seed: int | None = None  # Drawn at each start, unless a flag fixes it.
    startup_time: Any = None
    disaggregation_mode: str = "null"
    grammar_backend: str | None = None
    incremental_streaming_output: bool = False
    speculative_algorithm: str | None = None
    enable_deterministic_inference: bool = False
    enable_priority_scheduling: bool = False
    schedule_low_priority_values_first: bool = False


class _Weights(Struct):
    model_path: str
    weight_version: str | None = None


class _RankLoad(Struct):
    num_running_reqs: Count = 0
    num_waiting_reqs: Count = 0
    num_used_tokens: Count = 0
    total_prefill_uncached_tokens: Count = 0


class _Loads(Struct):
    loads: list[_RankLoad]


class _Detokenized(Struct):
    text: str


class _FinishReason(Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _MetaInfo(Struct):
    finish_reason: _FinishReason | None = None
    cached_tokens: Count = 0
    output_token_logprobs: list[_Entry] = []
    output_top_logprobs: list[list[_Entry] | None] = []
    input_token_logprobs: list[_Entry] = []
    input_top_logprobs: list[list[_Entry] | None] = []


class _Event(Struct):
    output_ids: list[TokenId] = []
    meta_info: _MetaInfo | None = None
    error: dict[str, Any] | None = None


class SglangServer:
    """`Engine` documents the methods."""

    name = "sglang"
    generate_path = "/generate"
    penalizes_prompt = False

    def __init__(
        self, client: ServerClient, card: ModelCard, settings: _Settings, weights: _Weights
    ) -> None:
        self._client = client
        self._settings = settings
        self._weights = weights
        version = None if weights.weight_version == "default" else weights.weight_version
        self.info = ServerInfo(
            version=settings.version,
            process_id=f"{settings.random_seed} {settings.startup_time}",
            model_name=card.id,
            model_path=weights.model_path,
            weights="@".join(filter(None, (weights.model_path, settings.revision, version))),
            context_length=settings.max_req_input_len + _ROOM_AFTER_LONGEST_PROMPT,
            cache_tokens=settings.max_total_num_tokens * settings.dp_size,
            page_size=settings.page_size or 1,
            dtype=settings.dtype,
            quantization=settings.quantization or "",
            kv_dtype=settings.kv_cache_dtype,
        )

    @classmethod
    async def connect(cls, client: ServerClient, model: ExpectedModel, card: ModelCard) -> Self:
        settings = await client.call_json(_Settings, "/server_info")
        if (mode := settings.disaggregation_mode) != "null":
            raise InvalidRequestError(
                f"it runs with --disaggregation-mode {mode}, but must serve whole requests"
            )
        return cls(client, card, settings, await client.call_json(_Weights, "/model_info"))

    async def is_unchanged(self) -> bool:
        # SGLang's /health generates a token, and takes a second at least.
        return await self._client.call_json(_Weights, "/model_info") == self._weights

    async def read_load(self) -> ServerLoad:
        ranks = (await self._client.call_json(_Loads, "/v1/loads?include=core")).loads
        prefill_tokens = sum(rank.total_prefill_uncached_tokens for rank in ranks)
        return ServerLoad(
            running=sum(rank.num_running_reqs for rank in ranks),
            waiting=sum(rank.num_waiting_reqs for rank in ranks),
            held_tokens=sum(rank.num_used_tokens for rank in ranks),
            work_counter=prefill_tokens,
            totals=WorkerTotals(prefill_tokens=prefill_tokens),
        )

    async def detokenize(self, token_ids: list[int]) -> str:
        body = {"tokens": token_ids, "skip_special_tokens": False}
        return (await self._client.call_json(_Detokenized, "/detokenize", body)).text

    async def flush_cache(self) -> None:
        await self._client.call("/flush_cache", {})

    def request_body(self, request: TokenRequest) -> Json:
        self._check(request)
        params, settings = request.params, self._settings
        sampling: Json = {
            "max_new_tokens": request.max_tokens,
            "min_new_tokens": request.min_tokens,
            "stop_token_ids": list(params.stop_token_ids),
            "ignore_eos": params.ignores_eos,
            "temperature": params.temperature,
            "top_k": params.top_k or -1,
            "top_p": params.top_p,
            "min_p": params.min_p,
            "frequency_penalty": params.frequency_penalty,
            "presence_penalty": params.presence_penalty,
            "repetition_penalty": params.repetition_penalty,
            "logit_bias": params.logit_bias or None,
        }
        # In deterministic mode, all requests without a seed would share one.
        if request.needs_seed or settings.enable_deterministic_inference:
            sampling["sampling_seed"] = request.seed
        if constraint := params.plain_constraint:
            sampling[_CONSTRAINT_KEYS[constraint.kind]] = constraint.text
        elif params.grammar:
            sampling["ebnf"] = params.grammar  # The llguidance backend reads Lark here too.
        body = {"input_ids": request.prompt_ids, "sampling_params": sampling, "stream": True}
        if params.top_logprobs is not None:
            body["return_logprob"], body["top_logprobs_num"] = True, params.top_logprobs
            body["logprob_start_len"] = 0 if request.prompt_logprobs else -1
        if request.cache_salt:
            body["cache_salt"] = request.cache_salt
        if settings.enable_priority_scheduling:
            sign = 1 if settings.schedule_low_priority_values_first else -1
            body["priority"] = sign * request.priority
        return body

    def event_parser(self, request: TokenRequest) -> EventParser:
        client, num_seen = self._client, 0

        def parse(data: bytes) -> TokenUpdate:
            nonlocal num_seen
            event = client.decode(_Event, data)
            if event.error:
                raise client.error_from(event.error.get("code"), event.error)
            if not (meta := event.meta_info):
                raise BadReplyError(f"{client.worker_id} sent an event without meta_info")
            if (finish := meta.finish_reason) and finish.type not in ("stop", "length"):
                raise client.error_from(finish.status_code, finish.message)
            # By default, each event repeats the whole output so far.
            start = 0 if self._settings.incremental_streaming_output else num_seen
            token_ids = event.output_ids[start:]
            stop, num_seen = start + len(token_ids), num_seen + len(token_ids)
            own, top = meta.output_token_logprobs[start:stop], meta.output_top_logprobs[start:stop]
            return TokenUpdate(
                token_ids,
                finish.type if finish else "",
                meta.cached_tokens,
                logprobs=list(_to_logprobs(own, top)),
                prompt_logprobs=_to_logprobs(
                    meta.input_token_logprobs[1:], meta.input_top_logprobs[1:]
                ),
            )

        return parse

    def _check(self, request: TokenRequest) -> None:
        client, params, settings = self._client, request.params, self._settings
        # With --allow-auto-truncate, the server would cut a longer prompt without saying so.
        if len(request.prompt_ids) >= settings.max_req_input_len:
            limit = f"{ContextLengthError.WORDS} {settings.max_req_input_len - 1} tokens"
            raise ContextLengthError(f"{client.worker_id}: for a prompt, the server's {limit}")
        if (
            params.grammar
            and not params.plain_constraint
            and settings.grammar_backend != "llguidance"
        ):
            cause = "SGLang needs --grammar-backend llguidance for tools, thoughts and Lark"
            raise unsupported_field(client, params.grammar_field, cause)
        if request.priority and not settings.enable_priority_scheduling:
            cause = "SGLang runs without --enable-priority-scheduling"
            raise unsupported_field(client, "priority", cause)
        ignores_seed = (
            settings.speculative_algorithm and not settings.enable_deterministic_inference
        )
        if ignores_seed and params.has_client_seed and params.temperature:
            cause = "SGLang speculates without --enable-deterministic-inference"
            raise unsupported_field(client, "seed", cause)
        if params.repetition_penalty > 2:
            raise unsupported_field(client, "repetition_penalty", "SGLang allows at most 2")


def _to_logprobs(own: list[_Entry], top: list[list[_Entry] | None]) -> Iterator[TokenLogprob]:
    """`top` is empty if no alternatives were asked for. A logprob of None is minus infinity."""

    def value(entry: _Entry) -> float:
        return -math.inf if entry[0] is None else entry[0]

    for entry, others in zip_longest(own, top[: len(own)]):
        best = others or []
        yield TokenLogprob(value(entry), [each[1] for each in best], list(map(value, best)))
