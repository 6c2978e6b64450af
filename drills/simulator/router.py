"""The simulated router. It follows `router/dispatch/`, and makes its choices with the real code."""

from collections.abc import Callable
from dataclasses import replace
from random import Random

from kvrelay.drills.load.traces import BLOCK_TOKENS
from kvrelay.drills.simulator.clock import VirtualClock
from kvrelay.drills.simulator.worker.requests import SimulatedRequest
from kvrelay.drills.simulator.worker.worker import SimulatedWorker
from kvrelay.router.routing.load import LoadClaim, WorkerLoad
from kvrelay.router.routing.policies import Policy
from kvrelay.router.routing.prefill_choice import prefers_local_prefill

# The load that each uncached token of a local prompt adds, as in router/dispatch/attempt.py.
_LOCAL_PREFILL_WEIGHT = 4


class SimulatedRouter:
    """Picks each request's workers, and passes the request from one to the other."""

    def __init__(
        self,
        policy: Policy,
        rng: Random,
        local_prefill_tokens: int,
        clock: VirtualClock,
        on_finished: Callable[[SimulatedRequest], None],
    ) -> None:
        """A decode worker computes each prompt of which it lacks at most `local_prefill_tokens`."""
        self.serving: dict[str, list[WorkerLoad]] = {"prefill": [], "decode": []}
        self.num_local_prompts = 0
        self._policy, self._rng = policy, rng
        self._local_prefill_tokens = local_prefill_tokens
        self._clock = clock
        self._on_finished = on_finished
        self._workers: dict[WorkerLoad, SimulatedWorker] = {}
        self._in_prefill: dict[SimulatedRequest, None] = {}  # An ordered set.

    def add_worker(self, worker: SimulatedWorker) -> None:
        self._workers[worker.view] = worker
        self.serving[worker.view.role].append(worker.view)

    def drain(self, worker: SimulatedWorker) -> None:
        """Send the worker no new requests."""
        self.serving[worker.view.role].remove(worker.view)

    def evict(self, worker: SimulatedWorker) -> None:
        """Drain the worker, and route all of its requests again."""
        self.drain(worker)
        requests = worker.hand_back_all()
        if worker.view.role == "decode":
            # A request that is on a prefill worker stays there, and gets another decode worker.
            for request in self._in_prefill:
                if request.claims["decode"].worker is worker.view:
                    request.end_claim("decode")
                    self._claim(self._pick("decode", request), request)
        for request in requests:
            self._in_prefill.pop(request, None)
            request.end_claim("prefill")
            request.end_claim("decode")
            num_tokens = request.recorded.input_tokens + request.num_outputs
            request.prompt = replace(request.prompt, num_tokens=num_tokens)
            self.route(request)

    def route(self, request: SimulatedRequest) -> None:
        decode = self._pick("decode", request) if self.serving["decode"] else None
        prefill = self._pick("prefill", request) if self.serving["prefill"] else None
        if decode and (not prefill or self._is_local(decode, prefill, request)):
            self.num_local_prompts += 1
            claim = self._claim(decode, request)
            claim.resize(claim.tokens + _LOCAL_PREFILL_WEIGHT * claim.missing_tokens)
        else:
            assert prefill
            if decode:
                self._claim(decode, request)
            claim = self._claim(prefill, request)
            self._in_prefill[request] = None
        claim.queue_prompt(0, self._clock.now_s)
        self._workers[claim.worker].submit(request)

    def on_worker_done(self, request: SimulatedRequest, role: str) -> None:
        request.end_claim(role)
        if role == "prefill":
            del self._in_prefill[request]
            if claim := request.claims.get("decode"):
                self._workers[claim.worker].submit(request, has_remote_kv=True)
                return
            request.first_token_s = request.last_token_s = self._clock.now_s
        self._on_finished(request)

    def _pick(self, role: str, request: SimulatedRequest) -> WorkerLoad:
        return self._policy(self.serving[role], request.prompt, self._rng)

    def _claim(self, worker: WorkerLoad, request: SimulatedRequest) -> LoadClaim:
        claim = LoadClaim(worker, request.prompt, self.serving[worker.role])
        request.claims[worker.role] = claim
        return claim

    def _is_local(self, decode: WorkerLoad, prefill: WorkerLoad, request: SimulatedRequest) -> bool:
        # A decode worker checks its limit against its own cache. The router's index would also
        # count the prefixes that other requests have yet to bring there.
        num_cached = self._workers[decode].cache.num_cached_blocks(request.recorded.blocks)
        cached_tokens = min(num_cached * BLOCK_TOKENS, request.recorded.input_tokens)
        if request.prompt.num_tokens - cached_tokens <= self._local_prefill_tokens:
            return True
        for view in (decode, prefill):
            view.pacing = self._workers[view].pacing
        return prefers_local_prefill(decode, prefill, request.prompt, 0, self._clock.now_s)
