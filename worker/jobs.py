"""Checks a job against this worker's limits, and turns it into the engine's request."""

import math
from collections.abc import Iterable

from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.net.rpc import CHANNEL_OPTIONS
from kvrelay.engine.engine import Engine
from kvrelay.engine.scheduler.request import Request, SamplingParams
from kvrelay.proto.worker_pb2 import Job

MAX_TOP_LOGPROBS = 256
MAX_GRAMMAR_CHARS = 1 << 20
_MAX_UPDATE_BYTES = dict(CHANNEL_OPTIONS)["grpc.max_receive_message_length"]


def prefill_request(job: Job, engine: Engine) -> Request:
    request = _request(job, engine)
    # The last token's KV is decode's to compute, but the token still needs a position.
    _check_fits(engine, "prefill", request.prefill_length, f"{len(request.tokens)} prompt tokens")
    return request


def decode_request(job: Job, engine: Engine) -> Request:
    request, how = _request(job, engine), job.generation
    _check_generation(job, engine.info.vocab_size)
    num_prompt_tokens = len(job.prompt_ids)
    if how.HasField("max_new_tokens"):
        max_new_tokens = how.max_new_tokens
    else:
        max_new_tokens = max(min(_limits(engine).values()) - num_prompt_tokens, 1)
        max_new_tokens = min(max_new_tokens, how.earlier_budget or max_new_tokens)
    wanted = f"{num_prompt_tokens} prompt tokens and {max_new_tokens} more for the output"
    _check_fits(engine, "decode", num_prompt_tokens + max_new_tokens, wanted)
    if max_new_tokens <= len(job.output_ids):
        raise InvalidRequestError("max_tokens leaves no token to generate")
    request.is_lossy = engine.scheduler.residency.is_lossy
    request.generation = SamplingParams(
        max_new_tokens=max_new_tokens,
        temperature=how.temperature,
        top_k=how.top_k,
        top_p=how.top_p,
        seed=how.seed,
        choice_index=how.choice_index,
        stop_token_ids=frozenset(how.stop_token_ids),
        frequency_penalty=how.frequency_penalty,
        presence_penalty=how.presence_penalty,
        repetition_penalty=how.repetition_penalty or 1.0,
        min_p=how.min_p,
        min_tokens=how.min_tokens,
        logit_bias=tuple(how.logit_bias.items()),
        top_logprobs=how.top_logprobs if how.HasField("top_logprobs") else None,
        prompt_logprobs=how.prompt_logprobs if how.HasField("prompt_logprobs") else None,
    )
    return request


def _check_generation(job: Job, vocab_size: int) -> None:
    how, max_rivals = job.generation, min(MAX_TOP_LOGPROBS, vocab_size)
    if not (0 <= how.temperature < math.inf and 0 < how.top_p <= 1):
        raise InvalidRequestError("temperature must be at least 0, and top_p above 0 and up to 1")
    ranges: list[tuple[str, Iterable[float], float, float]] = [
        ("min_p", [how.min_p], 0, 1),
        ("frequency_penalty", [how.frequency_penalty], -2, 2),
        ("presence_penalty", [how.presence_penalty], -2, 2),
        ("repetition_penalty", [how.repetition_penalty], 0, math.inf),
        ("each value of logit_bias", how.logit_bias.values(), -100, 100),
        ("top_logprobs", [how.top_logprobs], 0, max_rivals),
        ("prompt_logprobs", [how.prompt_logprobs], 0, max_rivals),
        ("the length of the schema or grammar", [len(how.grammar)], 0, MAX_GRAMMAR_CHARS),
    ]
    if how.HasField("max_new_tokens"):
        ranges.append(("min_tokens", [how.min_tokens], 0, how.max_new_tokens))
    for name, values, least, most in ranges:
        if not all(least <= value <= most for value in values):
            raise InvalidRequestError(f"{name} must be from {least} to {most}")
    _check_tokens("logit_bias: token id", how.logit_bias, vocab_size)
    _check_tokens("stop_token_ids: token id", how.stop_token_ids, vocab_size)
    if how.min_tokens and len(set(how.stop_token_ids)) == vocab_size:
        raise InvalidRequestError("min_tokens cannot be met when every token is a stop token")
    if how.HasField("prompt_logprobs"):
        _check_prompt_scores_fit(len(job.prompt_ids), how.prompt_logprobs, vocab_size)


def _check_prompt_scores_fit(num_tokens: int, num_rivals: int, vocab_size: int) -> None:
    id_bytes = -(-vocab_size.bit_length() // 7)  # As a varint.
    score_bytes = 14 + num_rivals * (id_bytes + 4)  # A float, and three tags with their lengths.
    most = (_MAX_UPDATE_BYTES - (1 << 16)) // score_bytes  # The rest is for the token's own.
    if num_tokens > most:
        raise InvalidRequestError(
            f"prompt_logprobs with {num_rivals} alternatives fit in a reply for at most {most} "
            f"prompt tokens, not {num_tokens}. Ask for fewer, or shorten the prompt."
        )


def _check_tokens(name: str, tokens: Iterable[int], vocab_size: int) -> None:
    if (last := max(tokens, default=0)) >= vocab_size:
        raise InvalidRequestError(f"{name} {last} is outside the vocabulary of {vocab_size}")


def _request(job: Job, engine: Engine) -> Request:
    tokens = [*job.prompt_ids, *job.output_ids]
    if not job.prompt_ids:
        raise InvalidRequestError("the prompt is empty")
    _check_tokens("token id", tokens, engine.info.vocab_size)
    salt, group = job.cache_salt or None, job.group or object()
    return Request(job.request_id, tokens, len(job.prompt_ids), None, salt, group=group)


def _limits(engine: Engine) -> dict[str, int]:
    cache, residency = engine.scheduler.cache, engine.scheduler.residency
    pool = "--hisparse-host-tokens" if residency.uses_host else "--max-total-tokens"
    return {
        "--context-length": engine.info.context_length,
        pool: cache.max_tokens,
        "longest context under --max-total-tokens": residency.max_tokens,
    }


def _check_fits(engine: Engine, role: str, num_tokens: int, wanted: str) -> None:
    for flag, limit in _limits(engine).items():
        if num_tokens > limit:
            raise InvalidRequestError(
                f"{wanted} can never fit in the {role} worker, whose {flag} is {limit}. "
                "Shorten the request, or raise that limit."
            )
