"""Checks a job against this worker's limits, and turns it into the engine's request.

A *job* is one choice of an API request, as the router sends it to a worker.
"""

import math
from collections.abc import Iterable

from kvrelay.common.config.settings import LatencyTargets
from kvrelay.common.errors import ContextLengthError, InvalidRequestError
from kvrelay.common.net.rpc import CHANNEL_OPTIONS
from kvrelay.engine.engine import Engine
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.request import Request
from kvrelay.proto.worker_pb2 import Job

MAX_TOP_LOGPROBS = 256
MAX_GRAMMAR_CHARS = 1 << 20
_MAX_UPDATE_BYTES = dict(CHANNEL_OPTIONS)["grpc.max_receive_message_length"]


def prefill_request(job: Job, engine: Engine) -> Request:
    """A request that only computes KV. Raises `InvalidRequestError` if it can never run here."""
    request = _base_request(job, engine)
    # Only `prefill_length` tokens need pages here, because decode computes the last token's KV.
    _check_fits(engine, "prefill", request.prefill_length, f"{len(request.tokens)} prompt tokens")
    return request


def decode_request(job: Job, engine: Engine) -> Request:
    """A request that generates tokens. Raises `InvalidRequestError` if it can never run here."""
    request, params = _base_request(job, engine), job.sampling_params
    _check_sampling_params(job, engine.info.vocab_size)
    num_prompt_tokens = len(job.prompt_ids)
    if params.HasField("max_new_tokens"):
        max_new_tokens = params.max_new_tokens
    else:
        # Generate as many tokens as fit. After a failover, keep to the limit that the earlier
        # worker chose (`earlier_output_limit`).
        max_new_tokens = max(min(_length_limits(engine).values()) - num_prompt_tokens, 1)
        max_new_tokens = min(max_new_tokens, params.earlier_output_limit or max_new_tokens)
    wanted = f"{num_prompt_tokens} prompt tokens and {max_new_tokens} more for the output"
    _check_fits(engine, "decode", num_prompt_tokens + max_new_tokens, wanted)
    if max_new_tokens <= len(job.output_ids):
        raise InvalidRequestError("max_tokens leaves no token to generate")
    request.replays_outputs = engine.scheduler.kv_cache.residency.is_lossy
    request.sampling_params = SamplingParams(
        max_new_tokens=max_new_tokens,
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        seed=params.seed,
        choice_index=params.choice_index,
        stop_token_ids=frozenset(params.stop_token_ids),
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        repetition_penalty=params.repetition_penalty or 1.0,
        min_p=params.min_p,
        min_tokens=params.min_tokens,
        logit_bias=tuple(params.logit_bias.items()),
        top_logprobs=params.top_logprobs if params.HasField("top_logprobs") else None,
        prompt_logprobs=params.prompt_logprobs if params.HasField("prompt_logprobs") else None,
    )
    return request


def _check_sampling_params(job: Job, vocab_size: int) -> None:
    params, max_top_logprobs = job.sampling_params, min(MAX_TOP_LOGPROBS, vocab_size)
    if not (0 <= params.temperature < math.inf and 0 < params.top_p <= 1):
        raise InvalidRequestError("temperature must be at least 0, and top_p above 0 and up to 1")
    ranges: list[tuple[str, Iterable[float], float, float]] = [
        ("min_p", [params.min_p], 0, 1),
        ("frequency_penalty", [params.frequency_penalty], -2, 2),
        ("presence_penalty", [params.presence_penalty], -2, 2),
        ("repetition_penalty", [params.repetition_penalty], 0, math.inf),
        ("each value of logit_bias", params.logit_bias.values(), -100, 100),
        ("top_logprobs", [params.top_logprobs], 0, max_top_logprobs),
        ("prompt_logprobs", [params.prompt_logprobs], 0, max_top_logprobs),
        ("the length of the schema or grammar", [len(params.grammar)], 0, MAX_GRAMMAR_CHARS),
    ]
    if params.HasField("max_new_tokens"):
        ranges.append(("min_tokens", [params.min_tokens], 0, params.max_new_tokens))
    for name, values, least, most in ranges:
        if not all(least <= value <= most for value in values):
            raise InvalidRequestError(f"{name} must be from {least} to {most}")
    _check_tokens("logit_bias: token id", params.logit_bias, vocab_size)
    _check_tokens("stop_token_ids: token id", params.stop_token_ids, vocab_size)
    if params.min_tokens and len(set(params.stop_token_ids)) == vocab_size:
        raise InvalidRequestError("min_tokens cannot be met when every token is a stop token")
    if params.HasField("prompt_logprobs"):
        _check_prompt_logprobs_fit(len(job.prompt_ids), params.prompt_logprobs, vocab_size)


def _check_prompt_logprobs_fit(num_tokens: int, num_top_logprobs: int, vocab_size: int) -> None:
    """The prompt's logprobs go out in one update, which must fit in a gRPC message."""
    id_bytes = -(-vocab_size.bit_length() // 7)  # The size of a token id as a protobuf varint.
    # The 14 bytes are the token's own logprob, and three protobuf tags with their lengths.
    # Each alternative adds its id and a 4-byte logprob.
    bytes_per_token = 14 + num_top_logprobs * (id_bytes + 4)
    # 64 KiB are set aside for the first output token, which is in the same update.
    most = (_MAX_UPDATE_BYTES - (1 << 16)) // bytes_per_token
    if num_tokens > most:
        raise InvalidRequestError(
            f"prompt_logprobs with {num_top_logprobs} alternatives fit in a reply for at most "
            f"{most} prompt tokens, not {num_tokens}. Ask for fewer, or shorten the prompt."
        )


def _check_tokens(name: str, tokens: Iterable[int], vocab_size: int) -> None:
    if (last := max(tokens, default=0)) >= vocab_size:
        raise InvalidRequestError(f"{name} {last} is outside the vocabulary of {vocab_size}")


def _base_request(job: Job, engine: Engine) -> Request:
    tokens = [*job.prompt_ids, *job.output_ids]
    if not job.prompt_ids:
        raise InvalidRequestError("the prompt is empty")
    _check_tokens("token id", tokens, engine.info.vocab_size)
    salt, group = job.cache_salt or None, job.group or object()
    scheduler = engine.scheduler
    router_targets = LatencyTargets(job.ttft_target_s or None, job.itl_target_s or None)
    scheduler.pacer.follow_router(router_targets)
    return Request(
        job.request_id,
        tokens,
        len(job.prompt_ids),
        None,
        salt,
        group=group,
        team=job.team,
        priority=job.priority,
        arrival_s=scheduler.clock() - job.waited_s,
    )


def _length_limits(engine: Engine) -> dict[str, int]:
    """Each limit on a request's length in tokens, under the name that an error gives it."""
    cache, residency = engine.scheduler.kv_cache.cache, engine.scheduler.kv_cache.residency
    pool = "--hisparse-host-tokens" if residency.cache_is_on_host else "--max-total-tokens"
    return {
        "--context-length": engine.info.context_length,
        pool: cache.max_tokens,
        "longest context under --max-total-tokens": residency.max_tokens,
    }


def _check_fits(engine: Engine, role: str, num_tokens: int, wanted: str) -> None:
    for flag, limit in _length_limits(engine).items():
        if num_tokens > limit:
            raise InvalidRequestError(
                f"{wanted} can never fit in the {role} worker, whose {flag} is {limit}. "
                f"Its {ContextLengthError.WORDS} {limit} tokens. Shorten the request, or raise "
                "that limit."
            )
