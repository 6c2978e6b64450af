"""Large bodies and hard schemas are limited, and do not hold up other requests."""

import asyncio
import gc
import json
import signal
import subprocess
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.common import grammar_trial
from kvrelay.common.errors import InvalidRequestError, OverloadedError
from kvrelay.common.grammar_trial import GrammarTrials
from kvrelay.router.api import body_reader as intake
from kvrelay.router.request.body import limits
from kvrelay.router.request.grammar import schema_checks
from tests.support.programs import wait_for

TEXT = st.text('[]{}"\\,:é', max_size=6)
VALUES = st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def depth_of(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(VALUES, st.integers(1, 9))
def test_nesting_is_measured_outside_strings_wherever_a_slice_ends(value, slice_bytes):
    data, depth = json.dumps([value]).encode(), depth_of([value])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "_SLICE_BYTES", slice_bytes)
        patch.setattr(limits, "MAX_JSON_DEPTH", depth)
        limits.check_structure(data)
        patch.setattr(limits, "MAX_JSON_DEPTH", depth - 1)
        with pytest.raises(InvalidRequestError, match="nested"):
            limits.check_structure(data)


@pytest.mark.parametrize("size_class", ["medium", "large"])
def test_large_bodies_share_a_budget_and_a_small_one_waits_for_none_of_them(
    monkeypatch, size_class
):
    size = {"medium": intake.MEDIUM_BODY_BYTES, "large": intake.LARGE_BODY_BYTES}[size_class] + 1
    gate = threading.Event()
    monkeypatch.setattr(intake, "MAX_HELD_BYTES", 8 * size)

    def request(num_bytes):
        async def stream():
            yield b" " * num_bytes

        return SimpleNamespace(headers={}, stream=stream, scope={})

    async def main():
        read_and_parse = intake.BodyReader().read_and_parse
        stuck = asyncio.gather(
            *(read_and_parse(request(size), lambda _: gate.wait(60)) for _ in range(8))
        )
        await asyncio.sleep(0)
        try:
            with pytest.raises(OverloadedError, match=f"{size_class} bodies"):
                await read_and_parse(request(size), len)
            assert await read_and_parse(request(5), len) == 5
        finally:
            gate.set()
        assert all(await stuck)
        assert await read_and_parse(request(8 * size), len) == 8 * size

    asyncio.run(main())


def test_a_schema_waits_for_others_only_until_its_deadline_and_is_then_not_tried(monkeypatch):
    gate, tried = threading.Event(), []

    def find_errors(trials, grammars):
        tried.extend(grammars)
        assert gate.wait(10)
        return [""]

    async def main():
        checks = schema_checks.SchemaChecker()
        slow, late, last = ([schema_checks.SchemaRule("field", text)] for text in "abc")
        first = asyncio.create_task(checks.check(slow))
        await asyncio.sleep(0)
        with monkeypatch.context() as patch:
            patch.setattr(schema_checks, "_TIMEOUT_S", 0)
            with pytest.raises(OverloadedError, match="not compiled within"):
                await checks.check(late)
        await asyncio.sleep(0)
        gate.set()
        await asyncio.gather(first, checks.check(last))

    monkeypatch.setattr(GrammarTrials, "find_errors", find_errors)
    asyncio.run(main())
    assert tried == ["start: a", "start: c"]


def test_small_schemas_go_ahead_of_large_ones_which_still_get_half_of_the_time(monkeypatch):
    gate, tried = threading.Event(), []

    def find_errors(trials, grammars):
        assert gate.wait(10)
        tried.append("L" if "large" in grammars[0] else "s")
        return [""]

    async def main():
        checks = schema_checks.SchemaChecker()
        texts = [f"large {n}" for n in range(4)] + [str(n) for n in range(12)]
        done = asyncio.gather(*(checks.check([schema_checks.SchemaRule("f", t)]) for t in texts))
        await asyncio.sleep(0)
        gate.set()
        await done

    clock = SimpleNamespace(monotonic=lambda: 3 * tried.count("L") + tried.count("s"))
    monkeypatch.setattr(schema_checks, "time", clock, raising=False)
    monkeypatch.setattr(GrammarTrials, "find_errors", find_errors)
    asyncio.run(main())
    assert "".join(tried) == "Lsss" * 4


def rule_of(schema):
    return [schema_checks.SchemaRule("field", f"%json {json.dumps(schema)}")]


@pytest.fixture
def children(monkeypatch):
    """The processes that the test starts."""
    started, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1]
    )
    return started


def test_new_schemas_share_one_trial_process_which_ends_with_its_owner(children):
    async def main():
        checks = schema_checks.SchemaChecker()
        await asyncio.gather(*(checks.check(rule_of({"const": n})) for n in range(300)))
        assert len(children) == 1

    asyncio.run(main())
    wait_for(lambda: (gc.collect(), children[0].poll())[1] is not None, "the child to end", 10)


def test_usual_schemas_do_not_wait_for_a_hard_ones_full_trial_and_it_is_tried_once(children):
    hard = [schema_checks.SchemaRule("field", f"/{'a?' * 30_000}/")]

    async def main():
        checks = schema_checks.SchemaChecker()
        refused = asyncio.gather(*(checks.check(hard) for _ in range(3)), return_exceptions=True)
        await asyncio.sleep(0)
        await checks.check(rule_of({"type": "integer"}))
        assert not refused.done()
        assert ["too long to compile" in str(error) for error in await refused] == [True] * 3

    asyncio.run(main())
    assert len(children) == 3  # One died in each queue, and one passed the usual schema.


def test_a_trial_process_that_is_killed_or_stopped_is_replaced_and_no_grammar_is_blamed(
    children, monkeypatch
):
    trials, grammars = GrammarTrials(), ['start: "a"', "junk"]
    faults = trials.find_errors(grammars)
    assert [bool(fault) for fault in faults] == [False, True]
    children[0].kill()
    children[0].wait()
    assert trials.find_errors(grammars) == faults
    children[1].send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(grammar_trial, "_TIMEOUT_S", 0.05)
        with pytest.raises(OverloadedError, match="could not be tried"):
            trials.find_errors(grammars)
    assert trials.find_errors(grammars) == faults
