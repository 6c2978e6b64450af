"""Invariant 1, through real processes: splitting changes nothing."""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import generate, make_engine, tapped_logits
from tests.support.marks import slow
from tests.support.models import random_tokens
from tests.support.needs import need_compiler
from tests.support.pair import BACKENDS, need_backend
from tests.support.programs import Cluster

P, CHUNK = 16, 32
# Prefill computes all but one token, so CHUNK + 2 leaves it a last chunk of one.
LENGTHS = [1, 2, P - 1, P, P + 1, P + 2, 2 * P, CHUNK + 1, CHUNK + 2, 3 * CHUNK + 2]


@pytest.fixture(
    scope="module", params=[*(f"tiny over {name}" for name in BACKENDS), slow("real over shm")]
)
def split(request):
    which, _, backend = request.param.split()
    need_backend(backend)
    model = (
        request.getfixturevalue("tiny")() if which == "tiny" else request.getfixturevalue("smollm")
    )
    settings = {"dtype": "float32", "chunked_prefill_size": CHUNK, "transfer_backend": backend}
    with Cluster(model, **settings) as cluster:
        yield model, cluster.split(max_total_tokens=20 * P), backend


def test_each_length_equals_transformers_cold_and_warm(split):
    model, api, backend = split
    for length in LENGTHS:
        api.flush()
        prompt = random_tokens(length, "alone")
        for cached in (0, (length - 1) // P * P):
            before = api.total("decode-0", "received_tokens").get(backend, 0)
            reply = api.post(prompt, 5).json()
            model.assert_greedy(prompt, reply["choices"][0]["token_ids"], 5)
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            received = api.total("decode-0", "received_tokens").get(backend, 0) - before
            assert received == length - 1 - cached
    assert api.total("decode-0", "failed_transfers") == 0


def test_a_batch_equals_transformers(split):
    model, api, backend = split
    shared = random_tokens(max(LENGTHS), "batch")
    prompts = [shared[:length] for length in LENGTHS] + [
        random_tokens(n, "batch") for n in LENGTHS[:5]
    ]
    before = api.total("decode-0", "received_tokens").get(backend, 0)
    for prompt, output in zip(prompts, api.generate_together(prompts, 8), strict=True):
        model.assert_greedy(prompt, output, 8)
    assert api.total("decode-0", "received_tokens")[backend] > before
    api.assert_clean()


def test_output_under_retraction_equals_transformers(split):
    model, api, _ = split
    prompts = [random_tokens(length, "crowd") for length in (2, P - 1, P + 1)]
    before = api.total("decode-0", "retractions")
    # Any two outputs overflow the pool. Drafts make the streams advance at very different speeds.
    length = 280
    for prompt, output in zip(prompts, api.generate_together(prompts, length), strict=True):
        model.assert_greedy(prompt, output, length)
    assert api.total("decode-0", "retractions") > before
    api.assert_clean()


@pytest.mark.slow
def test_bfloat16_logits_keep_their_bits_when_moved_batched_cached_and_retracted(smollm, tmp_path):
    need_compiler()
    prompts = {seed: random_tokens(length, "bits") for seed, length in enumerate(LENGTHS)}
    lengths = {seed: 280 if seed < 3 else 4 for seed in prompts}
    expected = set()

    def tap(seed, position, row):
        expected.add(f"{seed} {position} {hashlib.sha256(row.numpy()).hexdigest()}")

    unsplit = make_engine(smollm, threads=2)
    with tapped_logits(tap):
        for seed, prompt in prompts.items():
            generate(unsplit, [prompt], lengths[seed], seed=seed)

    command = [sys.executable, "-m", "tests.support.tapped_decode", tmp_path / "logits"]
    with Cluster(smollm, chunked_prefill_size=CHUNK) as cluster:
        api = cluster.split(command=command, max_total_tokens=20 * P)
        short = list(prompts)[3:]
        for seed in short:  # Cold, then warm.
            for _ in range(2):
                api.generate(prompts[seed], lengths[seed], seed=seed)
        for group in (short, [0, 1, 2]):
            with ThreadPoolExecutor(len(group)) as pool:
                list(pool.map(lambda s: api.generate(prompts[s], lengths[s], seed=s), group))
        totals = api.workers()["decode-0"]["totals"]
    assert totals["retractions"] and totals["received_tokens"] and totals["hit_tokens"]["device"]  # noqa: PT018
    assert set((tmp_path / "logits").read_text().splitlines()) == expected
