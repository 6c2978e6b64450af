import random

import pytest

from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.batch import ForwardMode, classify
from kvrelay.engine.scheduler.request import Phase, Request
from tests.support.engines import generate
from tests.support.toy import PAGE, toy_engine, toy_output


def history(engine):
    return [[(e.mode, e.stop - e.start) for e in batch] for batch in engine.runner.batches]


def test_a_one_token_last_chunk_is_prefill_and_does_not_sample():
    engine = toy_engine(chunk=8)
    assert generate(engine, [range(10)], 2) == [toy_output(range(10), 2)]
    modes = [
        (ForwardMode.PREFILL, 8),
        (ForwardMode.PREFILL, 1),
        (ForwardMode.CONTINUATION, 1),
        (ForwardMode.DECODE, 1),
    ]
    assert history(engine) == [[mode] for mode in modes]


def test_a_one_token_prompt_is_a_continuation():
    engine = toy_engine()
    generate(engine, [[7]], 1)
    assert history(engine) == [[(ForwardMode.CONTINUATION, 1)]]


@pytest.mark.parametrize("phase", [Phase.WAITING, Phase.RECEIVING, Phase.PREFILLED, Phase.DONE])
def test_a_request_that_was_not_admitted_cannot_be_in_a_batch(phase):
    with pytest.raises(RuntimeError, match=phase.name):
        classify(Request("r", [1], 1, SamplingParams(1), phase=phase))


def test_streams_go_on_while_a_long_prompt_is_prefilled():
    engine = toy_engine(chunk=8)
    generate(engine, [[1], range(25)], 5)
    assert history(engine)[1:3] == [[(ForwardMode.DECODE, 1), (ForwardMode.PREFILL, 8)]] * 2


@pytest.mark.parametrize("chunk", [8, 12, 64])
def test_a_burst_computes_its_shared_prefix_once(chunk):
    engine = toy_engine(chunk=chunk)
    generate(engine, [[*range(32), 100 + i] for i in range(4)], 1)
    assert engine.scheduler.totals.prefill_tokens == 32


def test_a_stop_token_ends_the_request_even_as_its_first():
    [first] = toy_output([1, 2], 1)
    assert generate(toy_engine(), [[1, 2]], 9, stop_token_ids=frozenset([first])) == [[first]]


@pytest.mark.parametrize(
    ("newcomer", "length", "first_admitted"),
    [([3] * 50, 70, ["0", "1", "1", "2"]), ([3], 100, ["0", "1", "2"])],
    ids=["no room for either", "room for the newcomer alone"],
)
def test_the_youngest_is_retracted_and_resumes_before_newcomers_once_it_fits(
    newcomer, length, first_admitted
):
    engine = toy_engine(num_pages=30, max_running=2)
    prompts = [[1], [2], newcomer]
    assert generate(engine, prompts, length) == [toy_output(prompt, length) for prompt in prompts]
    entries = [entry for batch in engine.runner.batches for entry in batch]
    admitted = [entry.request.id for entry in entries if entry.mode is ForwardMode.CONTINUATION]
    assert admitted[: len(first_admitted)] == first_admitted
    assert engine.scheduler.totals.retractions == len(admitted) - 3


def test_under_random_load_kv_is_right_pages_add_up_and_every_request_ends():
    retractions = 0
    for seed in range(150):
        rng = random.Random(seed)
        num_pages = rng.randint(2, 40)
        engine = toy_engine(num_pages, rng.randint(1, 20), rng.randint(1, 6))
        scheduler, requests, cancelled = engine.scheduler, [], set()
        for step in range(20_000):
            if step < 100 and rng.random() < 0.15:
                prompt = rng.choices([1, 1, 1, 2], k=rng.randint(1, min(num_pages * PAGE - 1, 30)))
                length = rng.randint(1, num_pages * PAGE - len(prompt))
                requests.append(Request(str(step), prompt, len(prompt), SamplingParams(length)))
                scheduler.add(requests[-1])
            if requests and rng.random() < 0.01:
                cancelled.add(victim := rng.choice(requests))
                scheduler.remove(victim)
            scheduler.start_queued_requests()
            if not engine.run_batch() and step >= 100:
                break
            held = {page for request in scheduler.started for page in request.table.pages}
            scheduler.kv_cache.cache.counts().check()
            assert scheduler.kv_cache.cache.counts().held == len(held), seed
        for request in set(requests) - cancelled:
            prompt = request.tokens[: request.num_prompt_tokens]
            assert request.output_ids == toy_output(
                prompt, request.sampling_params.max_new_tokens
            ), seed
        assert scheduler.kv_cache.cache.counts().held == 0, seed
        retractions += scheduler.totals.retractions
    assert retractions > 20
