"""Switches a worker's role, unless no other worker could take over that worker's requests.

`POST /workers/{id}/role` and the autoscaler both call `switch_role`. The worker's own part is in
worker/role_switch.py. Other routers learn of the new role from their polls.
"""

from kvrelay.common.errors import InvalidRequestError, UnavailableError
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.model_pin import describe_difference, served_model
from kvrelay.router.workers.registry import WorkerRegistry


async def switch_role(registry: WorkerRegistry, worker: WorkerHandle, role: str) -> None:
    """Switch `worker` to `role`, and wait for the switch. Do nothing if it has that role already.

    Raises `InvalidRequestError` if the switch is refused, and the worker keeps its old role. Raises
    `UnavailableError` if the worker is down or does not answer.
    """
    if worker.server_url and role != "decode":
        _refuse(worker, role, "another engine's server can only be a decode worker")
    if role == "decode":
        if await _needs_switch(registry, worker, role):
            _refuse(worker, role, _why_not_decode(registry))
            await _switch(registry, worker, role)
        return
    async with registry.last_decode_lock:
        if not await _needs_switch(registry, worker, role):
            return
        was_ready = worker.status == "ready"
        # A drained worker takes no new requests, but may still have streams.
        is_needed = was_ready or bool(worker.state.running + worker.state.waiting)
        _refuse(worker, role, _why_not_prefill(registry, worker) if is_needed else None)
        await _switch(registry, worker, role)
        # The lock is local to this router, so another router may have switched or drained the other
        # decode workers meanwhile. If so, switch back. Requests wait for a decode worker, so no
        # request is lost.
        if was_ready and (reason := _why_not_prefill(registry, worker)):
            await _switch(registry, worker, "decode")
            _refuse(worker, role, reason)


async def _needs_switch(registry: WorkerRegistry, worker: WorkerHandle, role: str) -> bool:
    await registry.refresh()  # Another router may have switched or drained any of the workers.
    if not worker.is_up:
        cause = f" ({worker.last_error})" if worker.last_error else ""
        raise UnavailableError(f"{worker.id} is {worker.status}{cause}, so it cannot switch now")
    if worker.leaving:
        raise InvalidRequestError(f"{worker.id} is being removed")
    return worker.role != role


async def _switch(registry: WorkerRegistry, worker: WorkerHandle, role: str) -> None:
    await worker.connection.switch_role(
        role, incarnation=worker.state.incarnation, vocabulary_digest=registry.vocabulary_digest
    )
    await registry.refresh()
    if worker.role != role:
        raise UnavailableError(
            f"{worker.id} switched to {role}, but has since gone silent or switched back"
        )


def _why_not_prefill(registry: WorkerRegistry, worker: WorkerHandle) -> str | None:
    """Why no other decode worker could continue `worker`'s streams. None if one could."""
    if not (others := [other for other in _ready_decodes(registry) if other is not worker]):
        return (
            "it is the last decode worker that is ready, so no request could be served. Add "
            "another, or switch a prefill worker to decode first."
        )
    model = served_model(worker.state)
    differences = [
        describe_difference(worker.id, model, other.id, served_model(other.state))
        for other in others
    ]
    if all(differences):
        return (
            f"no other decode worker could continue its streams: {differences[0]}. Drain it first."
        )
    return None


def _why_not_decode(registry: WorkerRegistry) -> str | None:
    decodes = _ready_decodes(registry)
    if decodes and all(decode.state.hisparse for decode in decodes):
        return (
            "the decode workers use HiSparse, which a prefill worker cannot take on. Start a new "
            "decode worker instead."
        )
    return None


def _ready_decodes(registry: WorkerRegistry) -> list[WorkerHandle]:
    return [w for w in registry.workers if w.role == "decode" and w.status == "ready"]


def _refuse(worker: WorkerHandle, role: str, reason: str | None) -> None:
    """Raise if there is a `reason`. The message has the same form as a worker's own refusal."""
    if reason:
        raise InvalidRequestError(f"{worker.id}: cannot switch to {role}: {reason}")
