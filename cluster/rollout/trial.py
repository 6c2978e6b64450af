"""Tries a new worker before it gets any client's request."""

import asyncio
import contextlib
import secrets

from kvrelay.common.errors import ConfigError
from kvrelay.router.routing.load import LoadClaim
from kvrelay.router.routing.prompt import HashedPrompt
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.job import Job, JobParams, TokenUpdate
from kvrelay.router.workers.running_job import JobFailedError

_TIMEOUT_S = 120
_POLL_S = 0.1
_PROMPT = (1, 2, 3, 4)


async def try_worker(worker: WorkerHandle) -> None:
    """Raise `ConfigError` unless the worker becomes ready and, for decode, generates tokens.

    Weights that hold NaN load without an error, and show only when a token is sampled.
    """
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            while worker.status != "ready":
                if worker.rejection:
                    raise ConfigError(f"the router cannot use {worker.id}: {worker.rejection}")
                await asyncio.sleep(_POLL_S)
            if worker.role == "decode":
                await _generate(worker)
    except TimeoutError:
        cause = f": {worker.last_error}" if worker.last_error else ""
        raise ConfigError(f"{worker.id} did not serve in {_TIMEOUT_S} s{cause}") from None
    except JobFailedError as failure:
        raise ConfigError(f"{worker.id} started, but failed a trial request: {failure}") from None


async def _generate(worker: WorkerHandle) -> None:
    name = f"rollout-trial-{secrets.token_hex(8)}"
    job = Job(name, _PROMPT, JobParams(max_new_tokens=2), cache_salt=name)
    claim = LoadClaim(worker.load, HashedPrompt.of(_PROMPT, name), [worker.load])
    with contextlib.closing(worker.run(job, claim, None)) as running:
        while not (
            isinstance(update := await running.read(), TokenUpdate) and update.finish_reason
        ):
            pass
