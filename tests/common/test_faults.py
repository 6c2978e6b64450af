import pytest

from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.faults import Fault, FaultPoints


def test_a_fault_fires_as_often_as_it_was_armed_and_is_counted():
    faults = FaultPoints(enabled=True)
    faults.arm("write", Fault("fail"), 2)
    assert [faults.fire("write") for _ in range(3)] == [Fault("fail"), Fault("fail"), None]
    assert (faults.fire("land"), faults.fired()) == (None, {"write:fail": 2})


@pytest.mark.parametrize(
    ("point", "fault", "message"),
    [
        ("wirte", Fault("fail"), "not one of the points"),
        ("land", Fault("drop"), "land can corrupt, fail"),
        ("write", Fault("delay", float("nan")), "a delay must be"),
    ],
)
def test_a_fault_that_could_never_fire_is_refused(point, fault, message):
    with pytest.raises(InvalidRequestError, match=message):
        FaultPoints(enabled=True).arm(point, fault, 1)


def test_a_fault_skips_chances_keeps_to_its_requests_and_expires():
    now_s = [0]
    faults = FaultPoints(enabled=True, clock=lambda: now_s[0])
    faults.arm("step", Fault("delay"), 9, skip=1, request_prefix="drill-", lifetime_s=5)
    batches = [["user"], ["drill-1"], ["user"], ["user", "drill-2"]]
    assert [bool(faults.fire("step", ids)) for ids in batches] == [False, False, False, True]
    now_s[0] = 6
    assert (faults.fire("step", ["drill-3"]), faults.fired()) == (None, {"step:delay": 1})
