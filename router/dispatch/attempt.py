"""One attempt at a job: on a decode worker and, if that asks for it, a prefill worker."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from dataclasses import dataclass

from kvrelay.proto.worker_pb2 import Handoff, Job, Update
from kvrelay.router.observability.request_trace import RequestTrace
from kvrelay.router.routing.load import LoadClaim
from kvrelay.router.routing.prompt import HashedPrompt
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.running_job import JobFailedError, RunningJob

# The load of a token that decode computes itself, against that of a token of context.
_LOCAL_PREFILL_WEIGHT = 4


@dataclass(frozen=True)
class ClaimedWorker:
    worker: WorkerHandle
    claim: LoadClaim


@dataclass(frozen=True)
class Route:
    prompt: HashedPrompt
    decode: ClaimedWorker
    prefill: ClaimedWorker | None

    @property
    def picks(self) -> list[ClaimedWorker]:
        return [pick for pick in (self.prefill, self.decode) if pick]

    @property
    def pair(self) -> tuple[str, str]:
        """The workers' ids, prefill's first. Without one, decode's stands in."""
        return self.picks[0].worker.id, self.decode.worker.id

    @property
    def cached_tokens(self) -> int:
        """The most that either worker had when it was picked."""
        return self.prompt.num_tokens - min(pick.claim.missing_tokens for pick in self.picks)


@dataclass(frozen=True)
class Placement:
    decode: str
    prefill: str | None
    warning: str


async def attempt(
    job: Job, route: Route, journey: RequestTrace
) -> AsyncGenerator[Placement | Update]:
    """Yields the placement once the workers have accepted it, then the tokens.

    Raises `JobFailedError`. However it ends, the jobs are cancelled and the claims given back.
    """
    decode, prefill = route.decode, route.prefill
    room, decode_peer = secrets.randbits(63) + 1, decode.worker.state.peer
    with ExitStack() as stack:
        unused = route.picks  # A job that has started gives back its own claim.
        stack.callback(_withdraw, unused)

        def start(
            pick: ClaimedWorker, handoff: Handoff | None, prompt_only: bool = False
        ) -> RunningJob:
            own = Job(handoff=handoff)
            own.MergeFrom(job)
            if prompt_only:
                own.ClearField("output_ids")
            running = pick.worker.run(own, pick.claim)
            unused.remove(pick)
            stack.callback(running.close)
            return running

        # Decode goes first: it knows what it lacks, and its room must exist before the invitation.
        offer = Handoff(room=room, peer=prefill.worker.state.peer) if prefill else None
        decoding = start(decode, offer)
        accepted = await decoding.read()
        job.generation.earlier_budget = accepted.budget
        token, stream_tokens = _reading(decoding, stack), decode.claim.tokens
        warning, idle_s = decode.worker.state.warning, 0.0
        if prefill and accepted.awaits_handoff:
            prefilling = start(
                prefill, Handoff(room=room, peer=decode_peer), accepted.replays_outputs
            )
            journey.enter("prefill_queue", prefill.worker.id)
            await _unless_done(token, prefilling)
            yield Placement(decode.worker.id, prefill.worker.id, warning)
            while (
                progress := await _unless_done(token, prefilling)
            ) and not progress.finish_reason:
                prefill.claim.resize(progress.tokens_to_go)
                journey.enter("prefill", prefill.worker.id, after_s=progress.queued_s)
                idle_s = progress.idle_s
                if not progress.tokens_to_go:
                    journey.enter("transfer", prefill.worker.id)
            prefilling.close()
        else:
            if prefill:
                prefill.claim.withdraw()
            decode.claim.resize(stream_tokens + _LOCAL_PREFILL_WEIGHT * decode.claim.missing_tokens)
            journey.enter("decode_queue", decode.worker.id)
            yield Placement(decode.worker.id, None, warning)
        update = await token
        # While decode is full, prefill also puts off inviting the requests further back.
        journey.note_first_token(decode.worker.id, max(update.queued_s, idle_s))
        while True:
            stream_tokens += len(update.token_ids)
            decode.claim.resize(stream_tokens)
            yield update
            if update.finish_reason:
                return
            update = await decoding.read()


def _withdraw(picks: list[ClaimedWorker]) -> None:
    for pick in picks:
        pick.claim.withdraw()


def _reading(job: RunningJob, stack: ExitStack) -> asyncio.Task[Update]:
    task = asyncio.create_task(job.read())
    stack.callback(_dismiss, task)
    return task


async def _unless_done(token: asyncio.Task[Update], prefilling: RunningJob) -> Update | None:
    """Prefill's next update. Until the first token, either worker's failure is the attempt's."""
    if not token.done():
        with ExitStack() as stack:
            update = _reading(prefilling, stack)
            await asyncio.wait([token, update], return_when=asyncio.FIRST_COMPLETED)
            # A worker's death says more than the failed handoff that follows from it.
            if update.done() and (not token.done() or _is_death(update)):
                return update.result()
    token.result()
    return None


def _is_death(read: asyncio.Task[Update]) -> bool:
    error = read.exception()
    return isinstance(error, JobFailedError) and error.lost_worker


def _dismiss(task: asyncio.Task[Update]) -> None:
    """Looking at its exception keeps asyncio from logging it as forgotten."""
    task.cancel()
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
