"""Checks a job against this worker's limits, and turns it into the engine's request."""

import math

from kvrelay.common.errors import InvalidRequestError
from kvrelay.engine.engine import Engine
from kvrelay.engine.request import Generation, Request
from kvrelay.proto.worker_pb2 import Job


def prefill_request(job: Job, engine: Engine) -> Request:
    request = _request(job, engine)
    # The last token's KV is decode's to compute, but the token still needs a position.
    _check_fits(engine, "prefill", request.prefill_length, f"{len(request.tokens)} prompt tokens")
    return request


def decode_request(job: Job, engine: Engine) -> Request:
    request, how = _request(job, engine), job.generation
    if not (0 <= how.temperature < math.inf and 0 < how.top_p <= 1):
        raise InvalidRequestError("temperature must be at least 0, and top_p above 0 and up to 1")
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
    request.generation = Generation(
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
    )
    return request


def _request(job: Job, engine: Engine) -> Request:
    tokens = [*job.prompt_ids, *job.output_ids]
    if not job.prompt_ids:
        raise InvalidRequestError("the prompt is empty")
    if max(tokens) >= engine.info.vocab_size:
        raise InvalidRequestError(
            f"token id {max(tokens)} is outside the vocabulary of {engine.info.vocab_size}"
        )
    return Request(job.request_id, tokens, len(job.prompt_ids), None, job.cache_salt or None)


def _limits(engine: Engine) -> dict[str, int]:
    cache, residency = engine.scheduler.cache, engine.scheduler.residency
    pool = "--hisparse-host-tokens" if residency.uses_host else "--max-total-tokens"
    return {
        "--context-length": engine.info.context_length,
        pool: cache.counts().total * cache.page_size,
        "longest context under --max-total-tokens": residency.max_tokens,
    }


def _check_fits(engine: Engine, role: str, num_tokens: int, wanted: str) -> None:
    for flag, limit in _limits(engine).items():
        if num_tokens > limit:
            raise InvalidRequestError(
                f"{wanted} can never fit in the {role} worker, whose {flag} is {limit}. "
                "Shorten the request, or raise that limit."
            )
