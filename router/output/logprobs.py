"""Logprobs in OpenAI's two formats: that of chat, and that of completions.

Most of each entry is encoded as JSON at once. That takes a tenth of the memory of Python objects,
and leaves little to encode when a long reply ends.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Raw
from msgspec.json import encode

from kvrelay.router.output.vocabulary import Vocabulary
from kvrelay.router.workers.job import TokenLogprob

_LOWEST_LOGPROB = -9999.0  # What OpenAI reports in place of minus infinity, which JSON lacks.


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


class LogprobsFormat(Protocol):
    """How one API presents logprobs."""

    def entry(self, token: int, logprob: TokenLogprob, offset: int) -> Any:
        """Format one token. `offset` is where its text begins in the choice's text."""

    def join(self, entries: Sequence[Any]) -> dict[str, Any]:
        """Build a choice's `logprobs` field from its tokens' entries."""


class ChatLogprobs:
    """The format of /v1/chat/completions: a list with an object for each token."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._spell = vocabulary.spell

    def entry(self, token: int, logprob: TokenLogprob, offset: int) -> Raw:
        top = list(map(self._describe, logprob.top_ids, logprob.top_logprobs))
        return Raw(encode({**self._describe(token, logprob.logprob), "top_logprobs": top}))

    def join(self, entries: Sequence[Raw]) -> dict[str, Any]:
        return {"content": entries, "refusal": None}

    def _describe(self, token: int, logprob: float) -> dict[str, Any]:
        name, data = self._spell(token)
        return {"token": name, "logprob": _finite(logprob), "bytes": data}


class CompletionLogprobs:
    """The format of /v1/completions: four parallel lists."""

    _COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._spell = vocabulary.spell

    def entry(self, token: int, logprob: TokenLogprob | None, offset: int) -> tuple[Any, ...]:
        """`logprob` is None for the first token of an echoed prompt."""
        name = self._spell(token)[0]
        if logprob is None:
            return name, None, None, offset
        top: dict[str, float] = {}
        for top_id, top_logprob in zip(logprob.top_ids, logprob.top_logprobs, strict=True):
            # If two tokens are spelled alike, the likelier one is kept.
            top.setdefault(self._spell(top_id)[0], _finite(top_logprob))
        top.setdefault(name, own := _finite(logprob.logprob))
        return name, own, Raw(encode(top)), offset

    def join(self, entries: Sequence[tuple[Any, ...]]) -> dict[str, Any]:
        return {key: [entry[at] for entry in entries] for at, key in enumerate(self._COLUMNS)}
