"""What to ask a server for, so that it starts a job or continues the job after a failover.

A server knows nothing of an output that another server began. There are two ways to go on:

- *Extend*: the tokens delivered so far are appended to the prompt.
- *Regenerate*: the server starts from the prompt again, with the same seed, and must make the
  delivered tokens again. This is for jobs whose sampling treats output tokens differently from
  prompt tokens: a grammar would restart after an extended prompt, and a frequency penalty would
  forget its counts.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.common.errors import ContextLengthError
from kvrelay.router.routing.prompt import server_salt
from kvrelay.router.workers.job import Job, JobParams


@dataclass(frozen=True)
class TokenRequest:
    """One request to a server, before an engine's file turns it into JSON."""

    prompt_ids: Sequence[int]
    max_tokens: int
    params: JobParams  # Its token limits and its seed are replaced by the fields here.
    min_tokens: int = 0
    seed: int = 0  # A signed 64-bit number.
    needs_seed: bool = False  # If not, leave the seed out, since seeded sampling is slower.
    prompt_logprobs: bool = False
    cache_salt: str = ""
    router_has_teams: bool = False  # If so, no request may read another team's cached prompts.
    priority: int = 0
    output_limit: int = 0  # The most tokens of the job's whole output, for `JobAccepted`.
    repeated_ids: Sequence[int] = ()  # The delivered tokens, if the server must regenerate them.
    # The name of the request's field, such as "frequency_penalty", that makes a failover regenerate
    # the output. None if a failover can append the output to the prompt.
    whole_output_field: str | None = None


def _field_that_needs_whole_output(params: JobParams, *, penalizes_prompt: bool) -> str | None:
    """The request's field because of which a job cannot be extended. None if it can.

    `penalizes_prompt` says whether the engine's repetition penalty covers the prompt's tokens too.
    """
    fields = {
        params.grammar_field: params.grammar,
        "frequency_penalty": params.frequency_penalty,
        "presence_penalty": params.presence_penalty,
        "repetition_penalty": params.repetition_penalty != 1 and not penalizes_prompt,
    }
    return next((name for name, is_used in fields.items() if is_used), None)


def plan_request(
    job: Job, worker_id: str, context_length: int, *, penalizes_prompt: bool, router_has_teams: bool
) -> TokenRequest:
    """Raises `ContextLengthError` if the job does not fit in the server's `context_length`."""
    params, room = job.params, context_length - len(job.prompt_ids)
    needed = params.max_new_tokens or max(len(job.output_ids) + 1, params.min_tokens)
    if needed > room:
        raise ContextLengthError(
            f"{worker_id}: a prompt of {len(job.prompt_ids)} tokens and {needed} more do not fit. "
            f"The server's {ContextLengthError.WORDS} {context_length} tokens."
        )
    output_limit = params.max_new_tokens or min(job.output_limit or room, room)
    whole_output_field = _field_that_needs_whole_output(params, penalizes_prompt=penalizes_prompt)
    extends = not whole_output_field
    appended = job.output_ids if extends else []
    return TokenRequest(
        prompt_ids=[*job.prompt_ids, *appended] if appended else job.prompt_ids,
        max_tokens=output_limit - len(appended),
        params=params,
        min_tokens=max(params.min_tokens - len(appended), 0),
        seed=_seed(params.seed, job.choice_index, len(appended)),
        needs_seed=params.temperature > 0 and (params.has_client_seed or not extends),
        prompt_logprobs=job.prompt_logprobs is not None,
        cache_salt=server_salt(job.cache_salt),
        router_has_teams=router_has_teams,
        priority=job.priority,
        output_limit=output_limit,
        repeated_ids=() if extends else tuple(job.output_ids),
        whole_output_field=whole_output_field,
    )


def _seed(seed: int, choice_index: int, num_appended: int) -> int:
    """The client's seed at the start of the first choice, and an unrelated one anywhere else.

    With one seed, all choices would be equal, and an extended output would use its noise twice.
    """
    data = seed.to_bytes(8)
    if choice_index or num_appended:
        data = hashlib.sha256(b"%d %d %d" % (seed, choice_index, num_appended)).digest()[:8]
    return int.from_bytes(data, signed=True)
