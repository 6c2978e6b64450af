"""Which workers take new requests while old and new ones run side by side."""

import random
from dataclasses import replace

import pytest

from kvrelay.proto.handoff_pb2 import BackendOffer, KVSpec, Peer
from kvrelay.proto.worker_pb2 import State
from kvrelay.router.workers.model_pin import served_model
from kvrelay.router.workers.pairing import RolloutRouting
from kvrelay.router.workers.registry import WorkerRegistry
from kvrelay.worker.state_message import state_from_message


def start(registry, role, weights):
    worker = registry.add(role)
    spec = KVSpec(model="m", weights_revision=weights)
    peer = Peer(id=worker.id, spec=spec, offers=[BackendOffer(name="shm")])
    worker.state = state_from_message(State(role=role, peer=peer))
    worker.set_status("ready", None)
    return worker


@pytest.mark.parametrize("seed", range(4))
def test_with_no_controller_at_most_one_decode_worker_idles_in_any_order_of_upgrade(seed):
    rng = random.Random(seed)
    for _ in range(10):
        registry = WorkerRegistry("m", 3, 3)
        roles = ["prefill"] * rng.randint(1, 2) + ["decode"] * rng.randint(1, 5)
        # As in two Deployments, each worker's successor is ready before the worker stops.
        steps = [start(registry, role, "old") for role in roles] * 2
        rng.shuffle(steps)
        for index, old in enumerate(steps):
            if old in steps[:index]:
                old.set_status("dead", "it was stopped")
            else:
                start(registry, old.role, "new")
            registry.check_serving()
            ready = {w for w in registry.workers if (w.role, w.status) == ("decode", "ready")}
            idle = ready - set(registry.pairing.decodes)
            assert [worker.state.weights_revision for worker in idle] in ([], ["new"])
            for decode in ready:
                partners = registry.pairing.prefills_for(decode)
                assert {p.state.weights_revision for p in partners} <= {
                    decode.state.weights_revision
                }
        assert not idle


def test_a_worker_being_removed_still_takes_the_jobs_that_only_its_model_can_run():
    registry = WorkerRegistry("m", 3, 3)
    old = start(registry, "decode", "old")
    old.set_status("draining", None)
    assert registry.pairing.decodes_for(served_model(old.state)) == []  # It may be replaced.
    new = start(registry, "decode", "new")
    assert registry.pairing.decodes_for(None) == [new]
    assert registry.pairing.decodes_for(served_model(old.state)) == [old]
    assert registry.pairing.prefills_for(old) == []
    old.state = replace(old.state, draining=True)
    assert registry.pairing.decodes_for(served_model(old.state)) == []


def test_in_a_rollout_a_worker_on_trial_gets_nothing_and_a_retiring_one_is_the_last_resort(caplog):
    registry = WorkerRegistry("m", 3, 3)
    pairing, prefill, old = (
        registry.pairing,
        *(start(registry, r, "old") for r in ("prefill", "decode")),
    )
    pairing.set_rollout(RolloutRouting(on_trial=frozenset(["decode-1"])))
    new = start(registry, "decode", "new")
    assert (pairing.decodes, pairing.decodes_for(served_model(new.state))) == ([old], [])
    pairing.set_rollout(RolloutRouting(retiring=frozenset([old.id, prefill.id])))
    assert (pairing.decodes, pairing.decodes_for(served_model(old.state))) == ([new], [old])
    assert (pairing.prefills_for(old), pairing.prefills_for(old, must_pair=True)) == ([], [prefill])
    assert (pairing.is_retired(old), pairing.is_retired(new)) == (True, False)
    assert (new.mismatch, "weights revision" in caplog.text) == (None, False)
    new.set_status("dead", "it crashed")
    assert (pairing.decodes, pairing.is_retired(old)) == ([old], False)
