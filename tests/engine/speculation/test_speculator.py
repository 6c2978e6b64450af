"""Draft lengths on a simulated clock, and the n-gram drafter."""

import random

import pytest

from kvrelay.common.config.overlap import should_overlap
from kvrelay.common.config.settings import EngineSettings
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.request import Request
from kvrelay.engine.speculation.ngram import NgramDrafter
from kvrelay.engine.speculation.speculator import Speculator
from tests.support.drafters import KnowingDrafter

TEXT = [3] * 20_000


def request_of(tokens):
    return Request("", tokens, len(tokens), SamplingParams(len(TEXT)))


class Simulation:
    """A step takes 1 s, and `row_cost` more for one draft token of every stream."""

    def __init__(self, num_streams, chance, row_cost, drafting_s=0.0):
        self.now_s, self.row_cost, self.drafting_s = 0.0, row_cost, drafting_s
        self.requests = [request_of([1]) for _ in range(num_streams)]
        self.drafter, self.rng = KnowingDrafter([TEXT], chance), random.Random(0)
        propose = self.drafter.propose

        def propose_at_a_cost(requests, limits):
            self.now_s += drafting_s * max(limits)
            return propose(requests, limits)

        self.drafter.propose = propose_at_a_cost
        self.speculator = Speculator(self.drafter, 7, 256, lambda: self.now_s)

    def speed_up(self, num_steps=400):
        """Over plain decoding. `rows` is left with each step's number of draft tokens."""
        requests, started_s, num_tokens, self.rows = self.requests, self.now_s, 0, []
        for _ in range(num_steps):
            drafts = self.speculator.plan(requests, len(requests))
            for request, draft in zip(requests, drafts, strict=True):
                count = [*draft, 2].index(2) + 1  # A wrong draft token is 2.
                request.tokens += TEXT[:count]
                num_tokens += count
            self.rows.append(rows := sum(map(len, drafts)))
            self.now_s += (1 + self.row_cost * rows / len(requests)) * self.rng.uniform(0.95, 1.05)
            self.speculator.record(len(requests), rows, has_prefill=False)
        return num_tokens / len(requests) / (self.now_s - started_s)


def test_right_drafts_get_long_while_rows_are_cheap():
    assert Simulation(1, 1.0, 0.05).speed_up() > 5.5


@pytest.mark.parametrize("num_streams", [1, 16])
@pytest.mark.parametrize("row_cost", [0.05, 0.4, 1.0])
@pytest.mark.parametrize("chance", [0, 0.15, 0.5])
def test_poor_drafts_cost_under_three_percent(num_streams, row_cost, chance):
    assert Simulation(num_streams, chance, row_cost).speed_up() > 0.97


def test_a_batch_that_is_bound_by_compute_stops_drafting():
    simulation = Simulation(16, 0.8, 1.0)
    simulation.speed_up()
    assert simulation.rows.count(0) > 380


def test_the_drafters_time_counts_against_drafts():
    assert Simulation(1, 0.5, 0.02, drafting_s=0.9).speed_up() > 0.95


def test_drafts_stop_on_unpredictable_text_and_resume_after_it():
    simulation = Simulation(1, 0.0, 0.05, drafting_s=0.001)
    simulation.speed_up(100)
    assert not any(simulation.rows[20:])
    simulation.drafter.chance = 1.0
    simulation.speed_up(10)
    assert 7 in simulation.rows


def test_a_gpu_keeps_its_overlapped_loop_unless_speculation_is_named():
    assert should_overlap(EngineSettings(), "cuda", prefill_only=False)
    named = EngineSettings(speculative_algorithm="ngram")
    assert not should_overlap(named, "cuda", prefill_only=False)
    assert should_overlap(named, "cuda", prefill_only=True)


def draft_of(drafter, request, limit=4):
    drafter.catch_up([request])
    return drafter.propose([request], [limit])[0]


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 1, 2], [3, 1, 2, 3]),
        ([5, 5, 5], [5, 5, 5, 5]),
        ([1, 2, 3, 1, 2, 4, 5, 6, 7, 1, 2], [4, 5, 6, 7]),  # The latest match.
        ([9, 1, 2, 3, 1, 2, 4, 9, 1, 2], [3, 1, 2, 4]),  # The longest match.
        ([256, 512, 0, 7, 1, 2], []),  # The bytes of 1, 2 occur across tokens.
    ],
)
def test_an_ngram_draft_is_what_followed_the_last_tokens_before(tokens, draft):
    assert draft_of(NgramDrafter(), request_of(tokens)) == draft


def test_a_long_prompt_is_read_and_searched_over_several_steps():
    drafter, request = NgramDrafter(), request_of(list(range(100_000)))
    request.tokens += [50, 51]
    drafts = []
    for token in range(52, 70):
        drafts.append(draft_of(drafter, request, 1) == [token])
        request.tokens.append(token)
    assert drafts == [False] * 8 + [True] * 10
    drafter.release(request)
    assert not drafter._histories
