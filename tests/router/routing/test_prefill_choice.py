"""The router sends a prompt to a prefill worker unless the decode worker is the better choice."""

from dataclasses import replace

import pytest

from kvrelay.common.pacing import WorkerPacing
from kvrelay.common.step_costs import StepCosts
from kvrelay.router.routing.load import LoadClaim, WorkerLoad
from kvrelay.router.routing.prefill_choice import prefers_local_prefill
from kvrelay.router.routing.prompt import HashedPrompt

IDLE = WorkerPacing(StepCosts(0.01, 0, 0, 0.001), 4, 0.1, 0, 0.075, 256)
STREAMING = replace(IDLE, streams_s=0.02, chunks_s=0.055)


def prompt(num_tokens, token=1):
    return HashedPrompt.of([token] * num_tokens, "")


class Pair:
    def __init__(self, **decode_pacing):
        self.decode = WorkerLoad("d", "decode", pacing=replace(STREAMING, **decode_pacing))
        cores = self.decode.pacing.shared_cores
        self.prefill = WorkerLoad("p", "prefill", pacing=replace(IDLE, shared_cores=cores))

    def queue(self, worker, num_tokens, priority=0):
        claim = LoadClaim(worker, prompt(num_tokens, token=num_tokens), [worker])
        claim.queue_prompt(priority, 0)
        return claim

    def is_local(self, num_tokens=1000, now_s=0):
        return prefers_local_prefill(self.decode, self.prefill, prompt(num_tokens), 0, now_s)


def test_a_prompt_is_local_only_while_the_prefill_workers_queue_is_long():
    pair = Pair()
    assert not pair.is_local()
    claim = pair.queue(pair.prefill, 3000)
    assert pair.is_local()
    claim.note_prompt_progress(500, 0)
    assert not pair.is_local()
    claim.release()
    assert not pair.prefill.prompt_queue


def test_a_prompt_stays_remote_if_the_decode_worker_would_take_even_longer():
    pair = Pair()
    pair.queue(pair.prefill, 3000)
    pair.queue(pair.decode, 3001)
    assert not pair.is_local()


def test_background_prompts_and_those_past_their_deadline_are_no_queue():
    pair = Pair()
    pair.queue(pair.prefill, 50_000, priority=1)
    assert not pair.is_local()
    pair.queue(pair.prefill, 50_001)
    assert (pair.is_local(now_s=3), pair.is_local(now_s=5)) == (True, False)


def test_other_routers_prompts_are_a_queue():
    pair = Pair()
    pair.prefill.other_tokens = 3000
    assert pair.is_local()


@pytest.mark.parametrize(
    ("pacing", "is_local"),
    [
        ({"local_prefill_is_fixed": True}, False),
        ({"chunk_size_is_fixed": True}, False),
        ({"chunk_size_is_fixed": True, "chunk_size": 32}, True),
        ({"costs": StepCosts(0.01)}, True),  # Decode has yet to time a chunk.
    ],
)
def test_fixed_settings_keep_their_meaning_and_never_break_the_gap_target(pacing, is_local):
    pair = Pair(**pacing)
    pair.queue(pair.prefill, 3000)
    assert pair.is_local() == is_local


def test_the_rest_of_a_prompt_that_only_decode_has_cached_is_local():
    pair = Pair()
    pair.decode.index.expect(prompt(900).hashes(pair.decode.hashing))
    assert pair.is_local()


def test_on_shared_cores_only_a_brief_prompt_is_taken_from_a_worker_with_streams():
    pair = Pair(shared_cores="laptop")
    assert (pair.is_local(100), pair.is_local(1000)) == (False, True)
    assert not Pair(shared_cores="laptop", streams_s=0).is_local(1000)
    assert Pair(shared_cores="laptop", streams_s=0.04).is_local(100)
    assert Pair(shared_cores="laptop", ttft_target_s=60).is_local(1000)


def test_an_idle_prefill_worker_whose_costs_look_too_high_gets_a_prompt_to_correct_them():
    pair = Pair()
    pair.prefill.pacing = replace(IDLE, costs=IDLE.costs.times(50))
    assert (pair.is_local(now_s=1), pair.is_local(now_s=60)) == (True, False)


def test_other_routers_prompts_do_not_count_as_one_long_prompt():
    pair = Pair()
    pair.prefill.pacing = replace(IDLE, costs=StepCosts(0.01, 0, 0, 1e-4, 2e-7))
    pair.prefill.other_tokens = 6000
    assert not pair.is_local()
