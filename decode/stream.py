"""Turns a decoding request's progress into the `Update` messages that its router gets."""

from collections.abc import Iterable

from kvrelay.common.errors import GrammarError, KvrelayError
from kvrelay.engine.sampling.params import Logprob
from kvrelay.engine.scheduler.request import Request
from kvrelay.proto import worker_pb2 as pb
from kvrelay.worker.role import ReportCallback

_NOT_FINITE = (
    "the model's logits are NaN or infinite: a value overflowed the KV cache's dtype or the "
    "activations' dtype, or the weights are damaged. Try --dtype float32."
)


class OutputStream:
    """One request's updates to the router: first its acceptance, then one for each token."""

    def __init__(self, request: Request, report: ReportCallback) -> None:
        self._request = request
        self._report = report
        self._next_update = pb.Update()  # Collects the fields that go out with the next token.
        self._queued_since_s: float | None = None
        self._num_sent = len(request.tokens)  # The router has the tokens that came with the job.

    def send_acceptance(self) -> None:
        request = self._request
        accepted = pb.Accepted(
            awaits_handoff=request.remote_prefill,
            output_limit=len(request.output_ids) + request.num_tokens_left,
            replays_outputs=request.replays_outputs,
        )
        self._report(pb.Update(accepted=accepted))

    def note_queued(self, now_s: float) -> None:
        self._queued_since_s = now_s

    def note_started(self, now_s: float) -> None:
        """Records the time in the queue. A restart after a retraction does not count."""
        if self._queued_since_s is not None:
            self._next_update.tokens.queued_s = now_s - self._queued_since_s
            self._queued_since_s = None

    def collect_prompt_logprobs(self) -> None:
        """Moves the prompt logprobs computed so far from the request into the next update.

        Call this after each chunk. Converting all the logprobs of a long prompt at once would stall
        other streams.
        """
        self._next_update.tokens.prompt_logprobs.extend(_to_messages(self._request.prompt_logprobs))
        self._request.prompt_logprobs.clear()

    def send_tokens(self) -> None:
        """Sends the tokens of the request's latest step, and then any error that has ended it."""
        request = self._request
        token_ids, self._num_sent = request.tokens[self._num_sent :], len(request.tokens)
        has_failed = request.finish_reason == "error"
        if has_failed and request.matcher and request.matcher.error:
            token_ids = token_ids[:-1]  # The token at which the grammar failed.
        for index, token in enumerate(token_ids):
            update, self._next_update = self._next_update, pb.Update()
            tokens = update.tokens
            tokens.token_ids.append(token)
            if index == len(token_ids) - 1 and not has_failed:
                tokens.finish_reason = request.finish_reason
            tokens.cached_tokens = request.num_cached_tokens or 0
            if request.new_logprobs:
                tokens.logprobs.extend(_to_messages([request.new_logprobs[index]]))
            self._report(update)
        if has_failed:
            self._report(self._failure())

    def _failure(self) -> KvrelayError:
        if (matcher := self._request.matcher) and matcher.error:
            why = f"the schema or grammar failed in the middle of the output: {matcher.error}"
            return GrammarError(why)
        return KvrelayError(_NOT_FINITE)


def _to_messages(logprobs: list[Logprob]) -> Iterable[pb.LogprobEntry]:
    return (
        pb.LogprobEntry(logprob=each.logprob, top_ids=each.top_ids, top_logprobs=each.top_logprobs)
        for each in logprobs
    )
