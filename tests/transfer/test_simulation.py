from collections import Counter

import pytest

from kvrelay.proto.handoff_pb2 import Drained
from kvrelay.transfer.base import CommonKVSender
from kvrelay.transfer.one_sided import OneSidedKVReceiver
from kvrelay.transfer.room import Room
from kvrelay.transfer.safety.quarantine import Quarantine
from tests.support.marks import slow
from tests.transfer.simulation import simulate

SCHEDULES = 2000


@pytest.mark.parametrize("schedules", [SCHEDULES // 10, slow(SCHEDULES)])
def test_no_schedule_breaks_an_invariant(schedules):
    seen = sum(map(simulate, range(schedules)), Counter())
    for event in ("finished", "retries", "tokens received", "steps with pages in quarantine"):
        assert seen[event] > schedules, seen
    for event in ("fences", "writes stopped by a fence", "restarts for pages"):
        assert seen[event] > schedules / 50, seen
    assert min(seen["window pages"], seen["recurrent pages"]) > schedules / 10, seen


def test_a_seed_replays():
    first, second = [], []
    assert simulate(7, first.append) == simulate(7, second.append)
    assert first == second


def free_on_timeout(receiver):
    """In place of the fence: once the wait is over, it takes the sender for drained."""
    receiver.drained = True
    return True


@pytest.mark.parametrize(
    ("target", "name", "broken", "violation"),
    [
        (OneSidedKVReceiver, "start_fence", free_on_timeout, "while a write could land"),
        (OneSidedKVReceiver, "may_be_written", lambda _: False, "while a write could land"),
        (
            CommonKVSender,
            "_report_drained",
            lambda s: s.room.send_message(drained=Drained()),
            "could land",
        ),
        (Quarantine, "pop_safe_pages", lambda _: [], "never ended"),
        (
            Room,
            "advance",
            lambda room, status: setattr(room, "_status", status),
            "went back|not final",
        ),
    ],
    ids=[
        "frees on timeout",
        "frees at once",
        "acks a failed write",
        "never frees",
        "status goes back",
    ],
)
def test_it_catches_a_broken_build(monkeypatch, target, name, broken, violation):
    monkeypatch.setattr(target, name, broken)
    with pytest.raises(AssertionError, match=violation) as caught:
        list(map(simulate, range(SCHEDULES)))
    with pytest.raises(AssertionError, match=violation):
        simulate(int(caught.value.__notes__[0].split()[-1]))
