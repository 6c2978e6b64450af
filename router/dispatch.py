"""Takes a job through its workers, and through other ones if they fail it."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from dataclasses import dataclass

from kvrelay.common.errors import KVTransferError, UnavailableError
from kvrelay.proto.worker_pb2 import Handoff, Job, Update
from kvrelay.router.client import RunningJob, WorkerClient
from kvrelay.router.policies import Policy
from kvrelay.router.registry import Registry

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 3  # In the last, decode does the prefill itself.


@dataclass(frozen=True)
class Placement:
    decode: str
    prefill: str | None
    warning: str


class Dispatcher:
    def __init__(self, registry: Registry, policy: Policy) -> None:
        self._registry = registry
        self._policy = policy

    async def run(self, job: Job) -> AsyncGenerator[Placement | Update]:
        """Yields the first placement that the workers accept, then each token once.

        Closing the generator cancels the job. It appends the tokens to `job.output_ids`.
        """
        placed = False
        for attempt in range(1, MAX_ATTEMPTS + 1):
            partners = self._registry.partners()
            decode = self._policy.pick(list(partners), job)
            prefills = partners[decode] if attempt < MAX_ATTEMPTS else []
            prefill = self._policy.pick(prefills, job) if prefills else None
            try:
                async with aclosing(_attempt(job, decode, prefill)) as events:
                    async for event in events:
                        if isinstance(event, Update):
                            job.output_ids.extend(event.token_ids)
                        elif placed:
                            continue
                        placed = True
                        yield event
                return
            except (KVTransferError, UnavailableError) as error:
                if attempt == MAX_ATTEMPTS:
                    raise UnavailableError(f"gave up after {attempt} attempts: {error}") from None
                logger.warning("trying request %s again: %s", job.request_id, error)


async def _attempt(
    job: Job, decode: WorkerClient, prefill: WorkerClient | None
) -> AsyncGenerator[Placement | Update]:
    room, decode_peer = secrets.randbits(63) + 1, decode.state.peer
    with ExitStack() as calls:

        def start(worker: WorkerClient, handoff: Handoff | None) -> RunningJob:
            own = Job(handoff=handoff)
            own.MergeFrom(job)
            running = worker.run(own)
            calls.callback(running.cancel)
            return running

        # Decode goes first: it knows what it lacks, and its room must exist before the invitation.
        decoding = start(decode, Handoff(room=room, peer=prefill.state.peer) if prefill else None)
        split = (await decoding.read()).awaits_handoff and prefill
        token = _reading(decoding, calls)
        if split:
            prefilling = start(split, Handoff(room=room, peer=decode_peer))
            await _either(token, _reading(prefilling, calls))
        yield Placement(decode.id, split.id if split else None, decode.state.warning)
        if split and not token.done():
            await _either(token, _reading(prefilling, calls))
        update = await token
        yield update
        while not update.finish_reason:
            update = await decoding.read()
            yield update


def _reading(job: RunningJob, calls: ExitStack) -> asyncio.Task[Update]:
    task = asyncio.create_task(job.read())
    # Looking at its exception keeps asyncio from logging it as forgotten.
    calls.callback(lambda: task.cancel() or task.cancelled() or task.exception())
    return task


async def _either(token: asyncio.Task[Update], prefill: asyncio.Task[Update]) -> None:
    """Until the first token, prefill's failure is the attempt's. Only decode notices its pause."""
    await asyncio.wait([token, prefill], return_when=asyncio.FIRST_COMPLETED)
    (token if token.done() else prefill).result()
