"""Workers' scores in the two shapes that OpenAI has for them.

The bulk is kept as JSON: it is a tenth of the size, and a long reply has little left to encode.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Raw
from msgspec.json import encode

from kvrelay.proto.worker_pb2 import Score
from kvrelay.router.output.vocabulary import Vocabulary

LOWEST = -9999.0  # What OpenAI reports in place of minus infinity, which JSON lacks.


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST else LOWEST


class LogprobsFormat(Protocol):
    def entry(self, token: int, score: Score, offset: int) -> Any:
        """`offset` is where the token's text begins in the choice's."""

    def join(self, entries: Sequence[Any]) -> dict[str, Any]:
        """A choice's `logprobs`."""


class ChatLogprobs:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._spell = vocabulary.spell

    def entry(self, token: int, score: Score, offset: int) -> Raw:
        rivals = list(map(self._describe, score.top_ids, score.top_logprobs))
        return Raw(encode({**self._describe(token, score.logprob), "top_logprobs": rivals}))

    def join(self, entries: Sequence[Raw]) -> dict[str, Any]:
        return {"content": entries, "refusal": None}

    def _describe(self, token: int, logprob: float) -> dict[str, Any]:
        name, data = self._spell(token)
        return {"token": name, "logprob": _finite(logprob), "bytes": data}


class CompletionLogprobs:
    _COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._spell = vocabulary.spell

    def entry(self, token: int, score: Score | None, offset: int) -> tuple[Any, ...]:
        """A prompt's first token has no score."""
        name = self._spell(token)[0]
        if score is None:
            return name, None, None, offset
        top: dict[str, float] = {}
        for rival, logprob in zip(score.top_ids, score.top_logprobs, strict=True):
            top.setdefault(self._spell(rival)[0], _finite(logprob))  # Two may be spelled alike.
        top.setdefault(name, own := _finite(score.logprob))
        return name, own, Raw(encode(top)), offset

    def join(self, entries: Sequence[tuple[Any, ...]]) -> dict[str, Any]:
        return {key: [entry[at] for entry in entries] for at, key in enumerate(self._COLUMNS)}
