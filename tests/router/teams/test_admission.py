"""Teams' limits, and their shares of a full router, on a clock that the tests move."""

import random
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvrelay.common.errors import InvalidRequestError, OverloadedError
from kvrelay.router.observability.counters import DispatchCounters
from kvrelay.router.teams.admission import Admission, TeamLimitError
from kvrelay.router.teams.team import Team

FLOOD, QUIET, METERED = Team("flood"), Team("quiet"), Team("metered", tokens_per_minute=600)


def fill(admission, team):
    """Take places until one is refused. Closing an item of the result gives its place back."""
    places = []
    with suppress(OverloadedError):
        while True:
            (place := ExitStack()).enter_context(admission.reserve(team))
            places.append(place)
    return places


@pytest.fixture
def clock():
    return SimpleNamespace(now_s=0.0)


@pytest.fixture
def admission(clock):
    return Admission(8, DispatchCounters(), lambda: clock.now_s)


def retry_after_s(admission, team, num_tokens):
    with pytest.raises(TeamLimitError, match="tokens-per-minute") as refusal:
        admission.charge_prompts(team, num_tokens)
    return refusal.value.retry_after_s


def test_each_choice_counts_against_a_teams_concurrent_requests(admission):
    team = Team("a", max_concurrent_requests=3)
    with admission.reserve(team, 2):
        with pytest.raises(TeamLimitError, match="is 3"), admission.reserve(team, 2):
            pass
        assert len(fill(admission, team)) == 1
    with (
        pytest.raises(InvalidRequestError, match="never fit in team a"),
        admission.reserve(team, 4),
    ):
        pass


def test_a_full_router_moves_to_equal_shares(admission):
    flood = fill(admission, FLOOD)
    quiet = fill(admission, QUIET)
    assert (len(flood), len(quiet)) == (8, 4)
    for _ in range(8):  # The flooding team asks first for each place that it gives back.
        flood.pop().close()
        flood += fill(admission, FLOOD)
    assert len(flood) == 4
    for place in quiet:
        place.close()
    assert len(fill(admission, FLOOD)) == 4


@pytest.mark.parametrize("seed", range(5))
def test_no_team_is_refused_within_its_share_and_the_total_is_bounded(seed):
    rng, counters, held = random.Random(seed), DispatchCounters(), []
    admission, teams = Admission(24, counters), [Team(name) for name in "abcd"]
    for step in range(1000):
        if held and rng.random() < 0.3:
            held.pop(rng.randrange(len(held)))[2].close()
        team, count = rng.choice(teams[: 1 + step // 200]), rng.randint(1, 3)
        own = sum(n for each, n, _ in held if each == team)
        try:
            (place := ExitStack()).enter_context(admission.reserve(team, count))
            held.append((team, count, place))
        except OverloadedError:
            assert own + count > 24 // len({team, *(each for each, *_ in held)})
            assert counters.in_flight + count > 24
        assert counters.in_flight == sum(n for _, n, _ in held) <= 24 + 12 + 8 + 6
    for *_, place in held:
        place.close()
    assert (counters.in_flight, counters.in_flight_by_team) == (0, {})


def test_retry_after_is_the_first_second_at_which_the_prompt_fits(admission, clock):
    admission.charge_prompts(METERED, 500)(400)  # The output takes the team past its limit.
    assert retry_after_s(admission, METERED, 55) == 36
    admission.charge_prompts(replace(METERED, name="other"), 600)
    clock.now_s += 35
    assert retry_after_s(admission, METERED, 55) == 1
    clock.now_s += 1
    admission.charge_prompts(METERED, 55)


def test_an_idle_team_saves_up_no_more_than_one_minute(admission, clock):
    admission.charge_prompts(METERED, 1)
    clock.now_s += 3600
    admission.charge_prompts(METERED, 600)
    assert retry_after_s(admission, METERED, 10) == 1


def test_a_prompt_over_the_limit_is_served_and_then_paid_off(admission):
    admission.charge_prompts(METERED, 1200)
    assert retry_after_s(admission, METERED, 1200) == 120


def test_a_new_limit_applies_to_the_tokens_already_used(admission):
    admission.charge_prompts(METERED, 600)
    assert retry_after_s(admission, replace(METERED, tokens_per_minute=60), 60) == 600
    admission.charge_prompts(replace(METERED, tokens_per_minute=1200), 600)
