"""Errors whose message is written for the user, who should never need the traceback."""


class KvrelayError(Exception):
    """The message names the cause and, where there is one, the way out."""


class ConfigError(KvrelayError):
    """A program cannot start with this model, these flags or this machine."""


class InvalidRequestError(KvrelayError):
    """The request is at fault, and sending it again cannot help."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class NotFoundError(InvalidRequestError):
    """The request names something that does not exist."""


class GrammarError(InvalidRequestError):
    """A worker cannot follow the request's schema or grammar, and no other worker could."""


class OverloadedError(KvrelayError):
    """A queue is full. The same request may succeed later."""


class UnavailableError(KvrelayError):
    """A worker that the request needs is gone, or cannot take it."""


class HandedBackError(UnavailableError):
    """A worker that is alive and well wants the request to go elsewhere."""


class NeedsPrefillError(UnavailableError):
    """A decode worker can generate from this prompt, but cannot compute its KV."""


class KVTransferError(KvrelayError):
    """A handoff ended without its KV. `cancelled` means that one side chose to end it."""

    def __init__(self, message: str, *, cancelled: bool = False) -> None:
        super().__init__(message)
        self.cancelled = cancelled


class RestartNeededError(KvrelayError):
    """A worker can get its quarantined pages back only as a new process."""


class RankLostError(RestartNeededError):
    """A rank of the worker has died or is cut off, so the others cannot go on."""
