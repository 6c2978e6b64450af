"""Errors whose message is written for the user, who should never need the traceback."""


class KvrelayError(Exception):
    """The base of all errors shown to users. Its message names the cause and any way out."""


class ConfigError(KvrelayError):
    """A program cannot start with this model, these flags or this machine."""


class InvalidRequestError(KvrelayError):
    """The request is at fault, and sending it again cannot help."""

    code: str | None = None  # One of the error codes of OpenAI's API.

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class NotFoundError(InvalidRequestError):
    """The request names something that does not exist."""


class ContextLengthError(InvalidRequestError):
    """A prompt and its output do not fit in the context.

    Agents shorten their history when they see this code, or the words "maximum context length is N
    tokens" in the message.
    """

    code = "context_length_exceeded"
    WORDS = "maximum context length is"


class GrammarError(InvalidRequestError):
    """A worker cannot follow the request's schema or grammar. Another worker would fail too."""


class OverloadedError(KvrelayError):
    """A queue is full. The same request may succeed later."""


class UnavailableError(KvrelayError):
    """A worker that the request needs is gone, or cannot take it."""


class HandedBackError(UnavailableError):
    """A healthy worker cannot finish the request, and the router should send it elsewhere.

    For example, the worker is draining or restarting, or has run out of memory.
    """


class ServerFaultError(UnavailableError):
    """Another engine's server failed a request with an internal error, but may be healthy."""


class NeedsPrefillError(UnavailableError):
    """A decode worker can generate from this prompt, but cannot compute its KV."""


class KVTransferError(KvrelayError):
    """A handoff (the transfer of a prompt's KV from prefill to decode) did not deliver its KV.

    `cancelled` is true if prefill or decode chose to end the handoff, and false if it failed.
    """

    def __init__(self, message: str, *, cancelled: bool = False) -> None:
        super().__init__(message)
        self.cancelled = cancelled


class RestartNeededError(KvrelayError):
    """A worker must restart as a new process.

    For example, only a restart may free pages that a failed KV transfer could still write to.
    """


class RankLostError(RestartNeededError):
    """One rank of a worker has died or is cut off, so the worker's other ranks cannot go on."""
