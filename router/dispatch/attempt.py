"""One attempt at a job: on a decode worker and, if that worker asks for one, a prefill worker.

A *job* is one choice of an API request. A *handoff* transfers the prompt's KV from the prefill
worker to the decode worker, and a *room* is the id under which both workers know that handoff. A
*claim* is the load that the router counts against a worker for the job. A *placement* names the
workers that have accepted the job.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from dataclasses import replace

from kvrelay.router.dispatch.route import AttemptRoute, ClaimedWorker, JobPlacement
from kvrelay.router.observability.request_trace import RequestTrace
from kvrelay.router.workers.job import (
    Job,
    JobAccepted,
    JobHandoff,
    JobUpdate,
    PrefillProgress,
    TokenUpdate,
)
from kvrelay.router.workers.running_job import JobFailedError, RunningJob

# A prompt token that decode computes itself counts as the load of this many tokens of context.
_LOCAL_PREFILL_WEIGHT = 4

JobEvents = AsyncGenerator[JobPlacement | TokenUpdate]


async def run_attempt(job: Job, route: AttemptRoute, trace: RequestTrace) -> JobEvents:
    """Yield the placement once the workers have accepted the job, then its tokens.

    Raises `JobFailedError`. However the attempt ends, it cancels the job on both workers and
    releases the route's claims.
    """
    decode, prefill = route.decode, route.prefill
    room, decode_peer = secrets.randbits(63) + 1, decode.worker.state.handoff_peer
    with ExitStack() as stack:
        unstarted = route.picks  # Once a job has started, closing it releases its claim.
        stack.callback(_withdraw_claims, unstarted)

        def start(pick: ClaimedWorker, job: Job, handoff: JobHandoff | None) -> RunningJob:
            job.waited_s = time.monotonic() - trace.start_s
            running = pick.worker.run(job, pick.claim, handoff)
            unstarted.remove(pick)
            stack.callback(running.close)
            return running

        # Start on the decode worker first. Only that worker knows whether it needs a handoff, and
        # it must know the room before the prefill worker's first message about the room arrives.
        offer = JobHandoff(room, prefill.worker.state.handoff_peer) if prefill else None
        job.local_prefill_tokens = route.prompt.num_tokens if route.prefers_local else 0
        _queue_prompt(decode if route.prefers_local or not prefill else prefill, route, job)
        if prefill and route.prefers_local:
            prefill.claim.resize(0)  # The handoff is on offer only in case decode has no room.
        decode_load_tokens = decode.claim.tokens
        local_load_tokens = decode_load_tokens + _LOCAL_PREFILL_WEIGHT * decode.claim.missing_tokens
        if decode.worker.server_url:  # A server accepts a job only when it has computed the prompt.
            decode.claim.resize(local_load_tokens)
            trace.enter("decode_queue", decode.worker.id)
        decoding = start(decode, job, offer)
        accepted = await decoding.read()
        assert isinstance(accepted, JobAccepted)
        job.output_limit = accepted.output_limit
        first_token = _read_in_task(decoding, stack)
        warning, prefill_idle_s = decode.worker.state.warning, 0.0
        if prefill and accepted.awaits_handoff:
            _queue_prompt(prefill, route, job)
            prefill_job = replace(job, output_ids=[]) if accepted.replays_outputs else job
            prefilling = start(prefill, prefill_job, JobHandoff(room, decode_peer))
            trace.enter("prefill_queue", prefill.worker.id)
            await _read_prefill(prefilling, first_token)  # Wait for `JobAccepted`.
            yield JobPlacement(decode.worker.id, prefill.worker.id, warning)
            prefill_idle_s = await _follow_prefill(prefill, prefilling, first_token, trace)
            prefilling.close()
        else:
            if prefill:
                prefill.claim.withdraw()
            _queue_prompt(decode, route, job)
            decode.claim.resize(local_load_tokens)
            trace.enter("decode_queue", decode.worker.id)
            yield JobPlacement(decode.worker.id, None, warning)
        update = await first_token
        assert isinstance(update, TokenUpdate)
        decode.claim.note_prompt_progress(0, time.monotonic())
        # While the decode worker has no free pages, the prefill worker sits idle and starts no
        # handoff for later requests. So that idle time also counts as a wait for decode's pages.
        trace.note_first_token(decode.worker.id, max(update.queued_s, prefill_idle_s))
        while True:
            decode_load_tokens += len(update.token_ids)
            decode.claim.resize(decode_load_tokens)
            yield update
            if update.finish_reason:
                return
            update = await decoding.read()
            assert isinstance(update, TokenUpdate)


def _queue_prompt(computer: ClaimedWorker, route: AttemptRoute, job: Job) -> None:
    """Count the prompt in the queue of the worker that is to compute it, and in no other's."""
    for pick in route.picks:
        pick.claim.unqueue_prompt()
    computer.claim.queue_prompt(job.priority, time.monotonic())


async def _follow_prefill(
    prefill: ClaimedWorker,
    prefilling: RunningJob,
    first_token: asyncio.Task[JobUpdate],
    trace: RequestTrace,
) -> float:
    """Keep the prefill worker's load and the trace current until the handoff ends.

    Return how long the prefill worker was idle, waiting for decode, while the job was queued.
    """
    idle_s = 0.0
    while isinstance(progress := await _read_prefill(prefilling, first_token), PrefillProgress):
        prefill.claim.resize(progress.tokens_to_go)
        prefill.claim.note_prompt_progress(progress.tokens_to_go, time.monotonic())
        trace.enter("prefill", prefill.worker.id, after_s=progress.queued_s)
        idle_s = progress.idle_s
        if not progress.tokens_to_go:
            trace.enter("transfer", prefill.worker.id)
    return idle_s


async def _read_prefill(
    prefilling: RunningJob, first_token: asyncio.Task[JobUpdate]
) -> JobUpdate | None:
    """The prefill worker's next update, or None once the decode worker has sent a token.

    Raises if either worker fails before that token.
    """
    if not first_token.done():
        with ExitStack() as stack:
            update = _read_in_task(prefilling, stack)
            await asyncio.wait([first_token, update], return_when=asyncio.FIRST_COMPLETED)
            # If both fail, report prefill's death rather than the failed handoff that it caused.
            if update.done() and (not first_token.done() or _lost_worker(update)):
                return update.result()
    first_token.result()  # Raises if the decode worker failed instead of sending a token.
    return None


def _withdraw_claims(picks: list[ClaimedWorker]) -> None:
    for pick in picks:
        pick.claim.withdraw()


def _read_in_task(job: RunningJob, stack: ExitStack) -> asyncio.Task[JobUpdate]:
    """Start reading the job's next update. The read is cancelled when `stack` closes."""
    task = asyncio.create_task(job.read())
    stack.callback(_cancel_quietly, task)
    return task


def _lost_worker(read: asyncio.Task[JobUpdate]) -> bool:
    """Whether a finished read failed because the worker seemed to die or hang."""
    error = read.exception()
    return isinstance(error, JobFailedError) and error.lost_worker


def _cancel_quietly(task: asyncio.Task[JobUpdate]) -> None:
    """Cancel the task and retrieve its exception, which asyncio would otherwise log."""
    task.cancel()
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
