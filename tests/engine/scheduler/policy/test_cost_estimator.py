"""A worker learns what its steps cost from their times alone."""

import random
from dataclasses import astuple

import pytest

from kvrelay.common.step_costs import num_pairs
from kvrelay.engine.scheduler.policy.cost_estimator import CostEstimator, StepSize
from tests.support.timed_toy import COSTS


def random_size(rng):
    streams, tokens, start = rng.randint(1, 16), rng.choice([0, 16, 60, 200]), rng.randrange(4000)
    return StepSize(
        streams, streams * rng.randint(50, 2000), tokens, num_pairs(start, start + tokens)
    )


def train(estimator, rng, num_steps=600, slowdown=1.0):
    for _ in range(num_steps):
        size = random_size(rng)
        estimator.record(size, size.time_s(COSTS) * slowdown * rng.uniform(0.95, 1.05))
    return estimator


def worst_error(estimator, rng, slowdown=1.0):
    sizes = [random_size(rng) for _ in range(50)]
    return max(abs(s.time_s(estimator.costs) / s.time_s(COSTS) / slowdown - 1) for s in sizes)


@pytest.mark.parametrize("seed", range(3))
def test_noisy_steps_give_costs_that_predict_other_steps(seed):
    rng = random.Random(seed)
    assert worst_error(train(CostEstimator(), rng), rng) < 0.12


def test_a_few_decode_steps_show_that_the_machine_has_slowed_down_for_prompts_too():
    rng, lone = random.Random(0), StepSize(1, 500)
    estimator = train(CostEstimator(), rng)
    for slowdown in [1] * 5 + [2] * 12:
        estimator.record(lone, lone.time_s(COSTS) * slowdown)
    assert worst_error(estimator, rng, slowdown=2) < 0.3


def test_neither_a_long_pause_nor_thousands_of_decode_steps_spoil_the_costs():
    rng, lone = random.Random(0), StepSize(1, 500)
    estimator = train(CostEstimator(), rng)
    estimator.record(StepSize(64, 64), 30.0)  # In a step of a new size.
    for number in range(3000):
        estimator.record(lone, 30.0 if number == 2980 else lone.time_s(COSTS))
    assert worst_error(estimator, rng) < 0.25, "within the margin that the pacer leaves"


def test_whatever_the_times_the_costs_are_finite_and_not_negative():
    for seed in range(30):
        rng, estimator = random.Random(seed), CostEstimator()
        for _ in range(40):
            estimator.record(random_size(rng), rng.choice([0, 10 ** rng.uniform(-7, 3)]))
            assert all(0 <= cost_s < 1e9 for cost_s in astuple(estimator.costs)), seed


@pytest.mark.parametrize("start", [0, 100, 100_000])
def test_the_tokens_within_a_time_take_that_time(start):
    num_tokens = COSTS.prefill_tokens_within(start, 0.5)
    assert COSTS.prefill_s(start, start + num_tokens) == pytest.approx(0.5)


def test_one_short_prompt_does_not_make_long_prompts_look_slow():
    estimator, short = CostEstimator(), StepSize(0, 0, 40, num_pairs(0, 40))
    estimator.record(short, short.time_s(COSTS))
    assert estimator.costs.prefill_s(0, 2048) < COSTS.prefill_s(0, 2048)


def test_the_costs_do_not_drift_over_many_noisy_steps_of_ever_new_sizes():
    rng, estimator, lone = random.Random(0), CostEstimator(), StepSize(1, 500)
    for _ in range(4000):
        streams, tokens, start = (int(2 ** rng.uniform(0, bits)) for bits in (6, 8, 13))
        context = streams * int(2 ** rng.uniform(6, 12))
        size = StepSize(streams, context, tokens, num_pairs(start, start + tokens))
        estimator.record(size, size.time_s(COSTS) * rng.lognormvariate(0, 0.6))
    for _ in range(100):
        estimator.record(lone, lone.time_s(COSTS))
    assert lone.time_s(estimator.costs) < 2 * lone.time_s(COSTS)
