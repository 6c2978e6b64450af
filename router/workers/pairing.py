"""Which decode workers take new requests, and which prefill workers can send KV to each.

Two workers *pair* if they have the same model, weights and KV layout, and a transfer backend in
common. A *handoff* is one transfer of a prompt's KV between them.
"""

import logging
import time
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from kvrelay.common.errors import UnavailableError
from kvrelay.router.workers.grpc_worker import choose_transfer_backend
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.model_pin import ServedModel, describe_difference, served_model

logger = logging.getLogger(__name__)

# A pair that fails every handoff has no load, and would attract every request. So after this many
# failures in a row, routing avoids the pair for a cooldown, which each further failure renews.
_FAILURES_BEFORE_COOLDOWN = 4
_COOLDOWN_S = 5.0

WorkerPair = tuple[str, str]  # Two workers' ids. For a handoff, the prefill worker's is first.


@dataclass(frozen=True)
class RolloutRouting:
    """What the controller of `kvrelay serve` tells every router while a rollout runs."""

    on_trial: frozenset[str] = frozenset()  # New workers, by id, that must get no request yet.
    # Old workers, by id, that get a request only if no other worker can take it.
    retiring: frozenset[str] = frozenset()


class WorkerPairing:
    """The compatible pairs among the ready workers. The registry updates it on every change."""

    def __init__(self) -> None:
        self.mismatch: str | None = None  # Why some prefill and decode worker cannot pair.
        self.decodes: list[WorkerHandle] = []  # The decode workers that take new requests.
        self.rollout: RolloutRouting | None = None  # Change it with `set_rollout`.
        # For every ready decode worker, the prefill workers that can send it KV.
        self._prefills: dict[WorkerHandle, list[WorkerHandle]] = {}
        self._workers: list[WorkerHandle] = []
        self._has_started = False
        # The decode workers that have had a prefill partner, each with its incarnation at the time.
        self._has_paired: dict[WorkerHandle, str] = {}
        self._last_logged: dict[WorkerPair, str] = {}
        self._failures_in_a_row: Counter[WorkerPair] = Counter()
        self._cooldown_until_s: dict[WorkerPair, float] = {}

    def decodes_for(self, model: ServedModel | None) -> list[WorkerHandle]:
        """The decode workers that serve `model`, or that take new requests if `model` is None.

        If no worker that takes new requests has `model`, fall back on the other ready workers. If
        the cluster has moved on to another model, fall back on workers that are being removed.
        """
        if model is None:
            return self.decodes
        leaving = filter(_is_leaving_decode, self._workers if self.decodes else [])
        for workers in (self.decodes, self._prefills, leaving):
            if matching := [worker for worker in workers if served_model(worker.state) == model]:
                return matching
        return []

    def prefills_for(self, decode: WorkerHandle, *, must_pair: bool = False) -> list[WorkerHandle]:
        """The prefill workers that can send KV to `decode`, except pairs in their cooldown.

        `must_pair` says that the request cannot do without a prefill worker. If every pair is in
        its cooldown or retiring, those pairs are then used too.
        """
        now_s, prefills = time.monotonic(), self._prefills.get(decode, [])
        usable = [p for p in prefills if self._cooldown_until_s.get((p.id, decode.id), 0) < now_s]
        return self._not_retiring(usable) or (prefills if must_pair else [])

    def set_rollout(self, rollout: RolloutRouting | None) -> None:
        """Route as a running rollout asks. None means that no rollout runs."""
        if rollout != self.rollout:
            self.rollout = rollout
            self.update(self._workers, has_started=self._has_started)

    def is_retired(self, worker: WorkerHandle) -> bool:
        """Whether this router has no request on a retiring worker, and would send it no new one."""
        is_retiring = not self._not_retiring([worker])
        return is_retiring and not worker.load.num_requests and worker not in self.decodes

    def note_handoff(self, pair: WorkerPair, *, succeeded: bool) -> None:
        if succeeded:
            self._failures_in_a_row.pop(pair, None)
            self._cooldown_until_s.pop(pair, None)
            return
        self._failures_in_a_row[pair] += 1
        if self._failures_in_a_row[pair] >= _FAILURES_BEFORE_COOLDOWN:
            self._cooldown_until_s[pair] = time.monotonic() + _COOLDOWN_S

    def update(self, workers: list[WorkerHandle], *, has_started: bool) -> None:
        """Recompute the pairs, and set each worker's `mismatch`.

        `has_started` says that the cluster has been ready before.
        """
        self._workers, self._has_started = workers, has_started
        on_trial = self.rollout.on_trial if self.rollout else frozenset()
        ready = [w for w in workers if w.status == "ready" and w.id not in on_trial]
        prefills = [worker for worker in ready if worker.role == "prefill"]
        self._prefills, self.mismatch = {}, None
        for worker in workers:
            worker.mismatch = None
        for decode in (worker for worker in ready if worker.role == "decode"):
            senders = [] if decode.server_url else prefills  # A server computes its own prompts.
            self._prefills[decode] = [p for p in senders if self._check_pair(p, decode)]
        self._has_paired = {
            worker: worker.state.incarnation
            for worker in workers
            if self._prefills.get(worker)
            or self._has_paired.get(worker) == worker.state.incarnation
        }
        own = self._choose_own_decodes(has_prefills=bool(prefills))
        decodes = [decode for decode in self._prefills if decode.server_url or decode in own]
        self.decodes = self._not_retiring(decodes) or decodes
        for one, other in pairwise(sorted(self._prefills, key=lambda w: w.state.engine)):
            if one.state.engine == other.state.engine:
                self._warn_if_models_differ(one, other)
        ready_ids = {worker.id for worker in ready}
        for table in (self._last_logged, self._failures_in_a_row, self._cooldown_until_s):
            for pair in [pair for pair in table if not ready_ids.issuperset(pair)]:
                del table[pair]

    def _choose_own_decodes(self, *, has_prefills: bool) -> list[WorkerHandle]:
        """The ready decode workers of kvrelay's own engine that may take new requests.

        A decode worker without a partner computes prompts itself. During an upgrade, old workers
        lose their partners and new ones have none yet, and both must serve. Two cases look like a
        mistake in the flags instead, which serving would hide: no pair at all at the first start,
        and a lone worker that has never matched any other.
        """
        decodes = [decode for decode in self._prefills if not decode.server_url]
        paired = [decode for decode in decodes if self._prefills[decode]]
        if self.rollout or not has_prefills:
            return decodes
        if not paired:
            return decodes if self._has_started else []
        models = {decode: tuple(served_model(decode.state).values()) for decode in decodes}
        num_unpaired = Counter(models[decode] for decode in decodes if not self._prefills[decode])
        return [d for d in decodes if d in self._has_paired or num_unpaired[models[d]] > 1]

    def _not_retiring(self, workers: list[WorkerHandle]) -> list[WorkerHandle]:
        if not self.rollout:
            return workers
        return [worker for worker in workers if worker.id not in self.rollout.retiring]

    def _warn_if_models_differ(self, one: WorkerHandle, other: WorkerHandle) -> None:
        if self.rollout:  # The difference is intended.
            return
        if difference := describe_difference(
            one.id, served_model(one.state), other.id, served_model(other.state)
        ):
            message = f"{difference}, so neither can continue the other's streams."
            other.mismatch = other.mismatch or message
            self._log_once((one.id, other.id), logging.WARNING, message)

    def _check_pair(self, prefill: WorkerHandle, decode: WorkerHandle) -> bool:
        """Return whether the two can pair. Log their backend, or record their mismatch."""
        pair = prefill.id, decode.id
        try:
            backend = choose_transfer_backend(prefill.state, decode.state)
        except UnavailableError as error:
            if not self.rollout:  # During a rollout, old and new workers are meant to differ.
                self.mismatch = prefill.mismatch = decode.mismatch = str(error)
                self._log_once(pair, logging.WARNING, str(error))
            return False
        message = f"{prefill.id} sends KV to {decode.id} over {backend}, the best that both offer"
        if decode.state.device == "cuda" and backend == "tcp":
            advice = "KV goes through the host; the nixl extra and --trusted-network avoid that"
            self._log_once(pair, logging.WARNING, f"{message}. {advice}")
        else:
            self._log_once(pair, logging.INFO, message)
        return True

    def _log_once(self, pair: WorkerPair, level: int, message: str) -> None:
        if self._last_logged.get(pair) != message:
            self._last_logged[pair] = message
            logger.log(level, message)


def _is_leaving_decode(worker: WorkerHandle) -> bool:
    """Whether the router is removing this decode worker, which itself still accepts jobs."""
    return worker.role == "decode" and worker.status == "draining" and not worker.state.draining
