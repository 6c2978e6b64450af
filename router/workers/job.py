"""A job, which is one choice of an API request, and the updates that a worker sends about it.

A decode worker sends `JobAccepted`, then a `TokenUpdate` for each step. A prefill worker sends
`JobAccepted`, then a `PrefillProgress` for each chunk, then `PrefillFinished`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvrelay.common.config.settings import LatencyTargets


class PlainConstraint(NamedTuple):
    """A constraint on a job's whole output, in a notation that other engines read."""

    kind: Literal["json", "regex", "gbnf"]
    text: str  # A JSON schema, a regular expression or a grammar.
    is_strict: bool = True  # If not, a schema's keywords may be ignored where they are not known.


@dataclass(frozen=True)
class JobParams:
    """How tokens are sampled and when they end. All jobs of an API request share one."""

    max_new_tokens: int | None = None  # None: as many as fit, up to `Job.output_limit`.
    min_tokens: int = 0  # No stop token is sampled before the output has this many tokens.
    stop_token_ids: Collection[int] = frozenset()
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # If set, report each token's logprob, and those of this many likeliest tokens.
    top_logprobs: int | None = None
    grammar: str = ""  # In llguidance's format. Empty if the output is unconstrained.
    # Only other engines' servers need the remaining fields.
    grammar_field: str = ""  # The request's field that `grammar` comes from, for errors.
    plain_constraint: PlainConstraint | None = None  # Equivalent to `grammar`, if one exists.
    ignores_eos: bool = False
    has_client_seed: bool = False  # If not, the router has drawn `seed`.


@dataclass
class Job:
    """One choice of an API request. The dispatcher keeps it current from attempt to attempt."""

    request_id: str = ""  # Choices after the first get the suffix "#INDEX".
    prompt_ids: Sequence[int] = ()
    params: JobParams = field(default_factory=JobParams)
    choice_index: int = 0  # Among the choices of its prompt. It selects the sampling noise.
    cache_salt: str = ""
    # An id that the jobs of one API request share. A worker schedules them as one request, for
    # fairness.
    group: int = 0
    # Caps the output if `max_new_tokens` is None, and a worker may lower it to what fits there.
    # 0 is no cap. Each attempt records its worker's budget, so a failover never extends the output.
    output_limit: int = 0
    # Like `JobParams.top_logprobs`, for the prompt's tokens. Cleared at the first output token.
    prompt_logprobs: int | None = None
    output_ids: list[int] = field(default_factory=list)  # The tokens delivered so far.
    # Workers have accepted an earlier attempt of this job, or another job of its API request. So a
    # full queue must not refuse the job.
    accepted_before: bool = False
    team: str = ""  # The team whose key sent the request. Teams get equal shares of a busy worker.
    priority: int = 0  # Lower goes first.
    # The dispatcher sets the next three fields for each attempt.
    waited_s: float = 0.0  # How long ago the request reached the router.
    targets: LatencyTargets = field(default_factory=LatencyTargets)  # The router's flags.
    # Asks the decode worker to compute the prompt itself, if it lacks at most this many tokens.
    local_prefill_tokens: int = 0


@dataclass(frozen=True)
class JobHandoff:
    """Tells a job's prefill and decode worker how to find each other, to transfer its KV."""

    room: int  # The id of this one KV transfer, like SGLang's `bootstrap_room`.
    peer: bytes  # The other worker's `WorkerState.handoff_peer`.


class TokenLogprob(NamedTuple):
    """A token's logprob and the likeliest tokens at its position, before any sampling setting."""

    logprob: float
    top_ids: Sequence[int] = ()  # Likeliest first.
    top_logprobs: Sequence[float] = ()


@dataclass(frozen=True)
class JobAccepted:
    """The first update of every job. Only a decode worker fills in the fields."""

    # Whether the decode worker waits for a prefill worker's KV. If not, it computes the prompt
    # itself.
    awaits_handoff: bool = False
    output_limit: int = 0  # The most tokens that the whole output can have on this worker.
    # After a failover: the decode worker recomputes the KV of `Job.output_ids` itself, so the
    # prefill worker must compute only the prompt. This is set under lossy HiSparse, where decode
    # attends to only some pages, so a prefill worker's full attention would give different KV.
    replays_outputs: bool = False


@dataclass(frozen=True)
class PrefillProgress:
    """A prefill worker has computed another chunk of the prompt."""

    tokens_to_go: int
    queued_s: float  # How long the job waited before its first chunk.
    idle_s: float  # The part of `queued_s` in which the worker was idle, waiting for decode.


@dataclass(frozen=True)
class PrefillFinished:
    """A prefill worker's last update: the decode worker has received the prompt's KV."""


@dataclass(slots=True)
class TokenUpdate:
    """New output tokens from a decode worker."""

    token_ids: Sequence[int]
    finish_reason: str = ""  # "stop" or "length" in the job's last update.
    # Prompt tokens that a cache supplied. A vLLM server tells this only in the last update.
    cached_tokens: int = 0
    queued_s: float = 0.0  # How long the job waited for pages on the decode worker.
    logprobs: Sequence[TokenLogprob] = ()  # One for each token, if the job asks for them.
    # With the first token: one for each prompt token but the first, if the job asks for them.
    # Iterate them only once, and off the event loop: iterating converts them from protobuf, which
    # is slow for a long prompt.
    prompt_logprobs: Iterable[TokenLogprob] = ()


JobUpdate = JobAccepted | PrefillProgress | PrefillFinished | TokenUpdate
