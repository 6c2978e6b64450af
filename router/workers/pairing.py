"""Which prefill workers can send KV to which decode workers.

Two workers *pair* if they have the same model, weights and KV layout, and a transfer backend in
common. A *handoff* is one transfer of a prompt's KV between them.
"""

import logging
import time
from collections import Counter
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


class WorkerPairing:
    """The compatible pairs among the ready workers. The registry updates it on every change."""

    def __init__(self) -> None:
        self.mismatch: str | None = None  # Why some prefill and decode worker cannot pair.
        self.decodes: list[WorkerHandle] = []  # The decode workers that take new requests.
        # For every ready decode worker, the prefill workers that can send it KV.
        self._prefills: dict[WorkerHandle, list[WorkerHandle]] = {}
        self._last_logged: dict[WorkerPair, str] = {}
        self._failures_in_a_row: Counter[WorkerPair] = Counter()
        self._cooldown_until_s: dict[WorkerPair, float] = {}

    def decodes_for(self, model: ServedModel | None) -> list[WorkerHandle]:
        """The decode workers that serve `model`, or that take new requests if `model` is None.

        If no worker that takes new requests has `model`, fall back on ready workers that pair with
        no prefill worker.
        """
        if model is None:
            return self.decodes
        paired = [worker for worker in self.decodes if served_model(worker.state) == model]
        return paired or [w for w in self._prefills if served_model(w.state) == model]

    def prefills_for(self, decode: WorkerHandle, *, must_pair: bool = False) -> list[WorkerHandle]:
        """The prefill workers that can send KV to `decode`, except pairs in their cooldown.

        `must_pair` says that the request cannot do without a prefill worker. If every pair is in
        its cooldown, the cooldowns are then ignored.
        """
        now_s, prefills = time.monotonic(), self._prefills[decode]
        usable = [p for p in prefills if self._cooldown_until_s.get((p.id, decode.id), 0) < now_s]
        return usable or (prefills if must_pair else [])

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

        If no pair matches, decode workers compute prompts themselves, but only if `has_started`
        says that the cluster has been ready before, or if no prefill worker is ready. At the first
        start, that fallback would hide a mistake in the flags.
        """
        ready = [worker for worker in workers if worker.status == "ready"]
        prefills = [worker for worker in ready if worker.role == "prefill"]
        self._prefills, self.mismatch = {}, None
        for worker in workers:
            worker.mismatch = None
        for decode in (worker for worker in ready if worker.role == "decode"):
            self._prefills[decode] = [p for p in prefills if self._check_pair(p, decode)]
        self.decodes = [decode for decode, partners in self._prefills.items() if partners]
        if not self.decodes and (has_started or not prefills):
            self.decodes = list(self._prefills)
        for one, other in pairwise(self._prefills):
            self._warn_if_models_differ(one, other)
        ready_ids = {worker.id for worker in ready}
        for table in (self._last_logged, self._failures_in_a_row, self._cooldown_until_s):
            for pair in [pair for pair in table if not ready_ids.issuperset(pair)]:
                del table[pair]

    def _warn_if_models_differ(self, one: WorkerHandle, other: WorkerHandle) -> None:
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
