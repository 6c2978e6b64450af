import random
from dataclasses import replace
from itertools import pairwise

import pytest

from kvrelay.common.pacing import WorkerPacing
from kvrelay.common.step_costs import StepCosts
from kvrelay.common.worker_state import PoolUsage, WorkerState, WorkerTotals
from kvrelay.router.sizing.autoscaler import Autoscaler, Patience
from kvrelay.router.sizing.demand import Demand, DemandMeter
from kvrelay.router.sizing.need import ClusterSize, Need

PACING = WorkerPacing(StepCosts(0.01, 1e-3, 0, 1e-3, 0), 5, 0.1, streams_s=0.03)


def state(role, busy_s, prefill_tokens=0, **fields):
    totals = WorkerTotals(prefill_tokens=prefill_tokens, busy_s=busy_s)
    return WorkerState(role=role, totals=totals, pacing=PACING, **fields)


def follow(needs, size, bounds=(1, 64)):
    """Give an autoscaler one need a second. Returns its decisions, by the second of each."""
    autoscaler, decisions = Autoscaler(*bounds), {}
    for now_s, need in enumerate(needs):
        if decision := autoscaler.decide(now_s, size, need):
            decisions[now_s], size = decision, decision.size
    return decisions


def test_the_meter_divides_a_decode_workers_time_between_prompts_and_streams():
    meter, pages = DemandMeter(), PoolUsage(total=100, held=50)
    for now_s in range(8):
        assert (meter.demand is None) == (now_s <= 5)
        decode = state("decode", now_s, 400 * now_s, running=20, waiting=3, pages=pages)
        meter.record(now_s, {"p": state("prefill", now_s / 2, waiting=3), "d": decode})
    # Chunks take 0.4 of the decode worker, which leaves time for 20 steps of 0.01 + 0.02 s.
    assert list(vars(meter.demand).values()) == pytest.approx([0.9, 0.4, 0.1, 20, 3, 0.01, 0.1])


@pytest.mark.parametrize("change", [{"incarnation": "new"}, {"role": "prefill"}])
def test_a_restart_or_a_role_switch_does_not_count_old_totals_as_load(change):
    meter = DemandMeter()
    for now_s in range(10):
        worker = state("decode", 0) if now_s < 5 else replace(state("decode", 900), **change)
        meter.record(now_s, {"worker": worker})
    assert (meter.demand.prompts, meter.demand.streams) == (0, 0)


def test_an_idle_or_lightly_loaded_cluster_is_one_colocated_worker():
    assert Need.of(Demand(0, 0, 0, 0, 0, 0, 0)).size == (0, 1)
    assert Need.of(Demand(0.3, 0.1, 0.1, 2, 0, 0.01, 0.1)).size == (0, 1)


def test_a_queue_a_tighter_gap_target_and_full_memory_each_raise_the_need():
    demand = Demand(4, 3, 0.1, running=100, waiting=0, step_s=0.01, itl_target_s=0.2)
    for change in ({"waiting": 100}, {"itl_target_s": 0.04}, {"full_steps": 3}):
        assert Need.of(replace(demand, **change)).size.total > Need.of(demand).size.total


def test_prefill_workers_get_more_of_the_prompts_while_half_the_workers_stay_for_streams():
    assert Need(6, 6, remote_share=0.6).size == (5, 7)
    assert Need(8, 4, remote_share=0.6).size == (6, 6)
    assert Need(11, 1, remote_share=0.8).size == (8, 4)


def test_roles_are_switched_before_a_worker_is_added():
    decisions = follow([Need(5.8, 1.9)] * 60, ClusterSize(1, 6)).values()
    assert [(each.action, each.role) for each in decisions] == [
        ("switch", "prefill"),
        ("add", "prefill"),
    ]
    assert "prompts need 5.8 workers" in str(next(iter(decisions)))


def test_a_worker_is_added_soon_and_removed_late():
    decisions = follow([Need(0, 3.5)] * 100 + [Need(0, 0.5)] * 400, ClusterSize(0, 2))
    assert {at_s: each.size for at_s, each in decisions.items()} == {
        Patience.add_s: (0, 4),
        100 + Patience.remove_s: (0, 1),
    }


def test_a_cluster_that_is_idle_shrinks_to_one_decode_worker():
    assert [*follow([Need(0, 0)] * 400, ClusterSize(1, 1)).values()][-1].size == (0, 1)


@pytest.mark.parametrize("period_s", [1, 15, 60])
def test_a_need_that_hovers_around_a_boundary_causes_no_flapping(period_s):
    needs = [Need(2.9 + 0.2 * (now_s // period_s % 2), 2) for now_s in range(700)]
    assert {d.action for d in follow(needs, ClusterSize(2, 3)).values()} <= {"add"}


def test_a_swing_of_less_than_a_worker_does_not_switch_a_role_back_and_forth():
    needs = [Need(2.3 + 0.8 * (now_s // 60 % 2), 2) for now_s in range(700)]
    assert [each.size for each in follow(needs, ClusterSize(2, 4), (6, 6)).values()] == [(3, 3)]


def test_the_reason_names_the_bound_that_holds_the_cluster_back():
    (decision,) = follow([Need(0, 9)] * 60, ClusterSize(0, 1), (1, 3)).values()
    assert (decision.size, decision.reason.endswith("--max-workers is 3")) == ((0, 3), True)


@pytest.mark.parametrize("seed", range(12))
def test_any_load_keeps_the_bounds_and_a_decode_worker_and_settles(seed):
    dice = random.Random(seed)
    low, high = sorted(dice.choices(range(1, 12), k=2))
    phases = [Need(dice.expovariate(0.3), dice.expovariate(0.3)) for _ in range(6)]
    needs = [need for need in phases for _ in range(dice.randrange(5, 100))] + [phases[-1]] * 300
    start = ClusterSize(prefill := dice.randrange(low), low - prefill)
    decisions = follow(needs, start, (low, high))
    sizes = [start, *(decision.size for decision in decisions.values())]
    assert all(low <= size.total <= high and size.decode > 0 <= size.prefill for size in sizes)
    for decision, (before, after) in zip(decisions.values(), pairwise(sizes), strict=True):
        sign = -1 if decision.action == "remove" else 1
        assert (
            getattr(after, decision.role) - getattr(before, decision.role) == sign * decision.count
        )
        assert decision.count > 0
    assert sizes[-1].total == min(max(phases[-1].size.total, low), high)
    assert abs(sizes[-1].prefill - phases[-1].split(sizes[-1].total).prefill) <= 1
    assert max(decisions, default=0) < len(needs) - 100
