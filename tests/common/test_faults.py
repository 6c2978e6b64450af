import pytest

from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.faults import Fault, Faults


def test_a_fault_fires_as_often_as_it_was_armed_and_is_counted():
    faults = Faults(enabled=True)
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
        Faults(enabled=True).arm(point, fault, 1)
