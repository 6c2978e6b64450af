"""Collects what a worker reports about itself: its load, its pages and its counters."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

import psutil

from kvrelay.common.faults import FaultPoints
from kvrelay.engine.hisparse.coordinator import HiSparseCoordinator
from kvrelay.proto import worker_pb2 as pb
from kvrelay.worker.ranks.group import RemoteRank
from kvrelay.worker.role import WorkerResources


class StateReporter:
    """Builds the replies to `GetState` and `GetHoldings`.

    Only the loop's thread may read the scheduler and the cache. That thread therefore calls
    `refresh` after each step, and `state` answers other threads from the last refresh.
    """

    def __init__(
        self,
        identity: pb.State,
        resources: WorkerResources,
        faults: FaultPoints,
        followers: Sequence[RemoteRank],
    ) -> None:
        """`identity` has the fields of the state that never change."""
        self._identity = identity
        self._engine = resources.engine
        self._scheduler = resources.engine.scheduler
        self._kv_cache = resources.engine.scheduler.kv_cache
        self._transfer_manager = resources.transfer_manager
        self._faults = faults
        self._followers = followers
        self._process = psutil.Process()
        self._after_last_step = pb.State()

    def state(self) -> pb.State:
        """The worker's state, summed over its ranks. For any thread: it never waits for a step."""
        engine, healths = self._engine, [rank.health for rank in self._followers]
        swaps = [engine.swap_stats(), *(health.swap_stats for health in healths)]
        faults_fired = Counter(self._faults.fired())
        for health in healths:
            faults_fired.update(health.faults_fired)
        state = pb.State(
            faults_fired=faults_fired,
            pacing=pb.Pacing(**asdict(self._scheduler.pacer.pacing)),
            overdue_s=max([engine.watchdog.overdue_s(), *(r.overdue_s for r in self._followers)]),
            rss_bytes=self._process.memory_info().rss + sum(h.rss_bytes for h in healths),
            totals=pb.Totals(
                hisparse_hit_bytes=sum(each.hit_bytes for each in swaps),
                hisparse_swapped_bytes=sum(each.swapped_bytes for each in swaps),
                checksum_mismatches=self._transfer_manager.num_checksum_mismatches
                + sum(health.checksum_mismatches for health in healths),
                storage_failures=engine.storage_failures()
                + sum(health.storage_failures for health in healths),
            ),
        )
        state.MergeFrom(self._identity)
        state.MergeFrom(self._after_last_step)
        return state

    def refresh(self, role: str, num_waiting: int, busy_s: float) -> None:
        """On the loop's thread: reads the scheduler, the cache and the transfers for `state`."""
        scheduler, transfers = self._scheduler, self._transfer_manager
        main_pool, other_pools = self._count_pages()
        self._after_last_step = pb.State(
            role=role,
            running=len(scheduler.started),
            waiting=num_waiting,
            rooms=len(transfers.open_transfers),
            pages=main_pool,
            other_pages=other_pools,
            pending_writes=self._kv_cache.tiers.num_pending_writes,
            totals=pb.Totals(
                prefill_tokens=scheduler.totals.prefill_tokens,
                received_tokens=transfers.received_tokens,
                received_pages=transfers.received_pages,
                failed_transfers=transfers.failed_transfers,
                retractions=scheduler.totals.retractions,
                busy_s=busy_s,
                handed_back=scheduler.totals.handed_back,
                draft_tokens=scheduler.totals.draft_tokens,
                accepted_tokens=scheduler.totals.accepted_tokens,
                hit_tokens=self._hit_tokens_by_tier(),
                written_tokens=self._kv_cache.tiers.written_tokens,
                quarantined_pages=transfers.quarantine.total_pages,
            ),
            last_error=transfers.last_error,
            quarantine_s=transfers.quarantine.oldest_s(),
            hisparse=self._describe_hisparse(),
        )

    def holdings(self, request_prefix: str) -> pb.Holdings:
        """On the loop's thread: what the requests whose ids start with `request_prefix` hold."""
        scheduler, transfers = self._scheduler, self._transfer_manager.open_transfers.values()
        requests = [*scheduler.started, *scheduler.waiting]
        requests = [request for request in requests if request.id.startswith(request_prefix)]
        return pb.Holdings(
            requests=len(requests),
            held_pages=sum(map(self._kv_cache.num_pages_of, requests)),
            quarantined_pages=self._transfer_manager.quarantine.num_pages_of(request_prefix),
            rooms=sum(transfer.request_id.startswith(request_prefix) for transfer in transfers),
        )

    def _count_pages(self) -> tuple[pb.PoolPages, dict[str, pb.PoolPages]]:
        """The page counts of the first cache group's pool, and those of the other pools by name.

        Raises if a pool's counts do not add up to its size.
        """
        pools, host_tier = self._kv_cache.cache.counts_by_group(), self._kv_cache.tiers.host
        first_group = next(iter(pools))
        for group, counts in host_tier.counts_by_group().items() if host_tier else ():
            pools["host" if group == first_group else f"host_{group}"] = counts
        for counts in pools.values():
            counts.check()
        messages = {name: pb.PoolPages(**vars(counts)) for name, counts in pools.items()}
        return messages.pop(first_group), messages

    def _hit_tokens_by_tier(self) -> dict[str, int]:
        totals = self._scheduler.totals
        # Under HiSparse the prefix cache itself is in host memory.
        top_tier = "host" if self._kv_cache.residency.cache_is_on_host else "device"
        num_not_fetched = totals.hit_tokens - totals.fetched_tokens.total()
        return {**totals.fetched_tokens, top_tier: num_not_fetched}

    def _describe_hisparse(self) -> pb.HiSparseState | None:
        if not isinstance(coordinator := self._kv_cache.residency, HiSparseCoordinator):
            return None
        config, allocator = coordinator.sparsity, coordinator.allocator
        return pb.HiSparseState(
            selector=config.selector,
            top_k=config.top_k,
            buffer_tokens=config.buffer_size,
            device_pages=allocator.num_pages,
            held_device_pages=allocator.num_pages - allocator.num_free,
        )
