"""The order of a rollout's steps, for clusters of every small shape."""

import random
from collections import Counter

import pytest

from kvrelay.cluster.rollout.steps import RolloutWorker, Start, next_step
from kvrelay.common.errors import ConfigError


def replace_all(workers, wanted, num_slots):
    """Yields the workers after each step."""

    def has_room(role, without):
        return len(workers) - bool(without) < num_slots

    for number in range(100):
        if not (step := next_step(workers, wanted, has_room)):
            return
        if isinstance(step, Start):
            workers = [*workers, RolloutWorker(f"new-{number}", step.role, False, True)]
        else:
            workers = [worker for worker in workers if worker.id != step.worker_id]
        yield workers
    raise AssertionError("the rollout never ends")


@pytest.mark.parametrize("seed", range(4))
def test_any_cluster_is_replaced_and_can_go_back_from_any_step_and_always_serves(seed):
    def check(workers):
        states = [workers, *replace_all(workers, wanted, num_slots)]
        for state in states:
            assert any(worker.role == "decode" and worker.is_ready for worker in state)
            assert wanted.total() - 1 <= len(state) <= min(num_slots, wanted.total() + 2)
            assert len(state) >= wanted.total() or num_slots == wanted.total()
        assert Counter(worker.role for worker in states[-1] if not worker.is_old) == wanted
        assert len(states[-1]) == wanted.total()
        return states

    rng = random.Random(seed)
    for _ in range(50):
        wanted = Counter(prefill=rng.randint(0, 4), decode=rng.randint(1, 5))
        num_slots = max(wanted.total() + rng.choice([0, 0, 1, 2, 9]), 2)
        old = [
            RolloutWorker(f"{role}-{n}", role, True, not n or rng.random() < 0.8)
            for role, count in wanted.items()
            for n in range(count)
        ]
        midway = rng.choice(check(old))
        check([RolloutWorker(f"was-{w.id}", w.role, not w.is_old, w.is_ready) for w in midway])


def test_the_only_worker_is_not_stopped_to_make_room():
    with pytest.raises(ConfigError, match="no room for a new decode worker"):
        list(replace_all([RolloutWorker("only", "decode", True, True)], Counter(decode=1), 1))


def test_a_cluster_whose_only_worker_is_dead_can_be_rolled_out_of():
    *_, [worker] = replace_all([RolloutWorker("only", "decode", True, False)], Counter(decode=1), 1)
    assert not worker.is_old
