"""vLLM's OpenAI server, through /v1/completions with `return_token_ids`."""

import contextlib
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Self

from msgspec import Meta, Struct

from kvrelay.common.errors import InvalidRequestError, ServerFaultError
from kvrelay.common.worker_state import WorkerTotals
from kvrelay.router.workers.http.client import BadReplyError, Json, NoRouteError, ServerClient
from kvrelay.router.workers.http.engines.base import (
    Count,
    EventParser,
    ModelCard,
    ServerInfo,
    ServerLoad,
    TokenId,
    list_models,
)
from kvrelay.router.workers.http.engines.metrics import Metrics, scrape
from kvrelay.router.workers.http.expected_model import ExpectedModel
from kvrelay.router.workers.http.token_request import TokenRequest
from kvrelay.router.workers.job import TokenLogprob, TokenUpdate

_START_TIME, _CACHE_CONFIG = "process_start_time_seconds", "vllm:cache_config_info"
_LOAD_METRICS = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "vllm:prompt_tokens_total",
    "vllm:prefix_cache_hits_total",
    "vllm:generation_tokens_total",
    "vllm:num_preemptions_total",
)
# A server with --disable-log-stats does not tell the size of its cache, so routing assumes this.
_ASSUMED_PAGE_SIZE, _ASSUMED_CONTEXTS = 16, 16
_CONSTRAINT_KEYS = {"json": "json", "regex": "regex", "gbnf": "grammar"}

_TokenName = Annotated[str, Meta(pattern=r"^token_id:\d{1,9}$")]


class _Logprobs(Struct):
    token_logprobs: list[float | None]
    top_logprobs: list[dict[_TokenName, float] | None]


class _Choice(Struct):
    token_ids: list[TokenId]
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _PromptDetails(Struct):
    cached_tokens: Count | None = None


class _Usage(Struct):
    prompt_tokens_details: _PromptDetails | None = None  # With --enable-prompt-tokens-details.


class _Event(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: dict[str, Any] | None = None


class _Version(Struct):
    version: str


class _Detokenized(Struct):
    prompt: str


class VllmServer:
    """`Engine` documents the methods."""

    name = "vllm"
    generate_path = "/v1/completions"
    penalizes_prompt = True

    def __init__(self, client: ServerClient, card: ModelCard, info: ServerInfo) -> None:
        self.info = info
        self._client = client
        self._card = card

    @classmethod
    async def connect(cls, client: ServerClient, model: ExpectedModel, card: ModelCard) -> Self:
        await client.call("/health")
        metrics = Metrics()
        with contextlib.suppress(NoRouteError):
            metrics = await scrape(client, [_START_TIME, _CACHE_CONFIG])
        caches = metrics.labels(_CACHE_CONFIG)
        context_length = card.max_model_len or model.context_length
        cache_tokens = sum(
            _number(cache, "kv_cache_size_tokens")
            or _number(cache, "num_gpu_blocks") * _number(cache, "block_size")
            for cache in caches
        )
        cache = caches[0] if caches else {}
        info = ServerInfo(
            version=(await client.call_json(_Version, "/version")).version,
            process_id=str(metrics.total(_START_TIME) or ""),
            model_name=card.id,
            model_path=card.root or card.id,
            weights=card.root or card.id,
            context_length=context_length,
            cache_tokens=cache_tokens or _ASSUMED_CONTEXTS * context_length,
            page_size=_number(cache, "block_size") or _ASSUMED_PAGE_SIZE,
            kv_dtype=cache.get("cache_dtype", "auto"),
        )
        return cls(client, card, info)

    async def is_unchanged(self) -> bool:
        await self._client.call("/health")  # It fails when the engine's own process has died.
        return (await list_models(self._client))[0] == self._card

    async def read_load(self) -> ServerLoad:
        metrics = await scrape(self._client, _LOAD_METRICS)
        running, waiting, _, prompt, hits, generated, preempted = (
            int(metrics.total(name)) for name in _LOAD_METRICS
        )
        held_tokens = int(metrics.mean("vllm:kv_cache_usage_perc") * self.info.cache_tokens)
        totals = WorkerTotals(
            prefill_tokens=max(prompt - hits, 0), hit_tokens={"device": hits}, retractions=preempted
        )
        return ServerLoad(running, waiting, held_tokens, prompt + generated, totals)

    async def detokenize(self, token_ids: list[int]) -> str:
        body = {"model": self._card.id, "tokens": token_ids}
        return (await self._client.call_json(_Detokenized, "/detokenize", body)).prompt

    async def flush_cache(self) -> None:
        try:
            await self._client.call("/reset_prefix_cache", {})
        except NoRouteError:
            raise InvalidRequestError(
                f"{self._client.worker_id} can flush its cache only if vLLM runs with "
                "VLLM_SERVER_DEV_MODE=1"
            ) from None

    def request_body(self, request: TokenRequest) -> Json:
        params, constraint = request.params, request.params.plain_constraint
        body = {
            "model": self._card.id,
            "prompt": request.prompt_ids,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
            "max_tokens": request.max_tokens,
            "min_tokens": request.min_tokens,
            "stop_token_ids": list(params.stop_token_ids),
            "ignore_eos": params.ignores_eos,
            "temperature": params.temperature,
            "top_k": params.top_k,
            "top_p": params.top_p,
            "min_p": params.min_p,
            "frequency_penalty": params.frequency_penalty,
            "presence_penalty": params.presence_penalty,
            "repetition_penalty": params.repetition_penalty,
            "logit_bias": params.logit_bias or None,
            "seed": request.seed if request.needs_seed else None,
            "cache_salt": request.cache_salt or None,
            "priority": request.priority,
        }
        if params.top_logprobs is not None:
            body["logprobs"], body["echo"] = params.top_logprobs, request.prompt_logprobs
            body["return_tokens_as_token_ids"] = True
        if constraint:
            body["structured_outputs"] = {_CONSTRAINT_KEYS[constraint.kind]: constraint.text}
        elif params.grammar:  # vLLM reads Lark too.
            body["structured_outputs"] = {"grammar": params.grammar}
        return body

    def event_parser(self, request: TokenRequest) -> EventParser:
        client, num_top = self._client, request.params.top_logprobs or 0
        num_echoed = len(request.prompt_ids) if request.prompt_logprobs else 0

        def parse(data: bytes) -> TokenUpdate:
            nonlocal num_echoed
            event = client.decode(_Event, data)
            if event.error:
                raise client.error_from(event.error.get("code"), event.error)
            details = event.usage and event.usage.prompt_tokens_details
            update = TokenUpdate((), cached_tokens=(details and details.cached_tokens) or 0)
            for choice in event.choices:
                if choice.finish_reason not in (None, "stop", "length"):
                    raise ServerFaultError(f"{client.worker_id} aborted the request")
                update.token_ids, update.finish_reason = (
                    choice.token_ids,
                    choice.finish_reason or "",
                )
                if logprobs := choice.logprobs:
                    if len(logprobs.token_logprobs) != len(logprobs.top_logprobs):
                        raise BadReplyError(f"{client.worker_id} sent malformed logprobs")
                    update.logprobs = list(_to_logprobs(logprobs, num_echoed, None, num_top))
                    update.prompt_logprobs = _to_logprobs(logprobs, 1, num_echoed, num_top)
                    num_echoed = 0
            return update

        return parse


def _number(labels: dict[str, str], name: str) -> int:
    return int(text) if (text := labels.get(name, "")).isdecimal() else 0


def _to_logprobs(
    logprobs: _Logprobs, start: int, stop: int | None, num_top: int
) -> Iterator[TokenLogprob]:
    """Keep only the best `num_top` alternatives, since vLLM also lists the sampled token."""
    entries = zip(logprobs.token_logprobs, logprobs.top_logprobs, strict=True)
    for logprob, top in islice(entries, start, stop):
        best = sorted((top or {}).items(), key=lambda entry: -entry[1])[:num_top]
        ids = [int(name.removeprefix("token_id:")) for name, _ in best]
        yield TokenLogprob(logprob or 0.0, ids, [value for _, value in best])
