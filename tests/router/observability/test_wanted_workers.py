"""The gauge `kvrelay_wanted_workers`, from workers' states alone."""

from kvrelay.common.worker_state import WorkerState, WorkerTotals
from kvrelay.router.observability.wanted_workers import WantedWorkers
from kvrelay.router.workers.registry import WorkerRegistry


def samples(wanted):
    [gauge] = wanted.collect()
    return {sample.labels["role"]: sample.value for sample in gauge.samples}


def test_a_router_that_routes_nothing_reports_the_clusters_need_and_nothing_without_data():
    wanted = WantedWorkers(registry := WorkerRegistry("m", 3, 3))
    workers = [registry.add(role) for role in ("decode", "prefill", "prefill", "prefill")]
    for now_s in range(30):
        for worker in workers:
            totals = WorkerTotals(busy_s=now_s * (worker.role == "prefill"))
            worker.status, worker.state = "ready", WorkerState(worker.role, totals=totals)
        wanted.measure(now_s)
        assert now_s or samples(wanted) == {}
    # Three workers are busy with prompts. The decode workers are to compute some of those.
    assert samples(wanted)["prefill"] >= 2
    assert sum(samples(wanted).values()) == 4

    # With no prefill worker to follow the gauge, the decode workers must take the whole load.
    total, registry.workers[1:] = sum(samples(wanted).values()), []
    wanted.measure(29.1)
    assert samples(wanted) == {"prefill": 0, "decode": total}
    workers[0].status = "unreachable"
    wanted.measure(30)
    assert samples(wanted) == {}
