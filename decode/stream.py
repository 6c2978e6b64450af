"""What a call hears of its request."""

from collections.abc import Iterable

from kvrelay.common.errors import GrammarError, KvrelayError
from kvrelay.engine.scheduler.request import Logprob, Request
from kvrelay.proto import worker_pb2
from kvrelay.worker.role import JobCall

_NOT_FINITE = (
    "the model's logits are NaN or infinite: a value overflowed the KV cache's dtype or the "
    "activations' dtype, or the weights are damaged. Try --dtype float32."
)


class OutputStream:
    def __init__(self, call: JobCall, request: Request) -> None:
        self.call = call
        self._request = request
        self._next = worker_pb2.Update()  # Gathers what goes with the next token.
        self._queued_since_s: float | None = None

    def accept(self) -> None:
        request = self._request
        update = worker_pb2.Update(
            awaits_handoff=request.remote_prefill,
            budget=len(request.output_ids) + request.num_tokens_left,
            replays_outputs=request.is_lossy,
        )
        self.call.report(update)

    def note_queued(self, now_s: float) -> None:
        self._queued_since_s = now_s

    def note_started(self, now_s: float) -> None:
        """Only its first start counts, and not one after a retraction."""
        if self._queued_since_s is not None:
            self._next.queued_s, self._queued_since_s = now_s - self._queued_since_s, None

    def take_prompt_scores(self) -> None:
        """Chunk by chunk, since converting a long prompt's at once would stall other streams."""
        self._next.prompt_scores.extend(_messages(self._request.prompt_scores))
        self._request.prompt_scores.clear()

    def send_token(self) -> None:
        request = self._request
        if request.finish_reason == "error":
            self.call.report(self._failure())
            return
        update, self._next = self._next, worker_pb2.Update()
        update.token_ids.append(request.tokens[-1])
        update.finish_reason = request.finish_reason
        update.cached_tokens = request.num_cached_tokens or 0
        if request.score:
            update.scores.extend(_messages([request.score]))
        self.call.report(update)

    def _failure(self) -> KvrelayError:
        if (matcher := self._request.matcher) and matcher.error:
            why = f"the schema or grammar failed in the middle of the output: {matcher.error}"
            return GrammarError(why)
        return KvrelayError(_NOT_FINITE)


def _messages(scores: list[Logprob]) -> Iterable[worker_pb2.Score]:
    return (
        worker_pb2.Score(logprob=s.logprob, top_ids=s.top_ids, top_logprobs=s.top_logprobs)
        for s in scores
    )
