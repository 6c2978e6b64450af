"""A draft model in a real engine: the output never changes, and its own KV and pages are right."""

import random
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.common.errors import ConfigError
from kvrelay.engine.memory import sizing
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.request import Request
from tests.engine.speculation.test_verification import OFF, random_jobs, run
from tests.support.drafters import drafting_engine
from tests.support.engines import generate, make_engine
from tests.support.gguf_files import WIDE, write_gguf
from tests.support.models import AUX_GROUP_MODELS, VOCAB_SIZE, Model, random_tokens, swap_tokens
from tests.support.programs import environment

PROMPTS = [random_tokens(length, "draft") for length in (1, 19, 45)]
EMBEDDING = "model.embed_tokens.weight"


def edited(model, folder, edit):
    tensors = load_file(model.folder / "model.safetensors", backend="pread")
    edit(tensors)
    save_file(tensors, shutil.copytree(model.folder, folder) / "model.safetensors")
    return Model(folder)


def blurred(model, folder):
    """A copy that often agrees with the model, and often does not."""

    def blur(tensors):
        generator = torch.Generator().manual_seed(0)
        for tensor in tensors.values():
            tensor += 0.012 * torch.randn(tensor.shape, generator=generator)

    return edited(model, folder, blur)


def assert_all_released(drafter):
    assert sorted(drafter._free_pages) == list(range(drafter.limits.num_pages))
    assert sorted(drafter._free_slots) == list(range(drafter.limits.num_slots))
    assert not drafter._sequences
    assert not drafter._given_up


def assert_same_output(model, draft, prompts=PROMPTS, length=24, how=None, **settings):
    """Returns the engine's totals."""
    engine, drafter = drafting_engine(model, draft, **settings)
    expected = generate(make_engine(model, **OFF, **settings), prompts, length, **how or {})
    assert generate(engine, prompts, length, **how or {}) == expected
    assert_all_released(drafter)
    return engine.scheduler.totals


SHAPES = {
    "llama": ({}, {}),
    "gemma": (AUX_GROUP_MODELS["gemma"], {}),
    "window alone": (AUX_GROUP_MODELS["mistral"], {}),
    "latent": ({"family": "deepseek_v32"}, {}),
    "q8_0": ({}, {"quantization": "q8_0", "dtype": "bfloat16"}),
    "two ranks": ({}, {"tp_size": 2}),
    "retraction": ({}, {"max_total_tokens": 192}),
}


def shapes(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name != "llama")) for name in names]


@pytest.mark.parametrize("shape", shapes(SHAPES))
def test_tokens_and_logprobs_are_those_of_plain_decoding(tiny, tmp_path, shape):
    model, settings = tiny(**SHAPES[shape][0]), SHAPES[shape][1]
    jobs = random_jobs(random.Random(shape))
    engine, drafter = drafting_engine(model, blurred(model, tmp_path / "draft"), **settings)
    assert run(engine, jobs, None) == run(make_engine(model, **OFF, **settings), jobs, None)
    totals = engine.scheduler.totals
    assert 20 < totals.accepted_tokens < totals.draft_tokens
    assert_all_released(drafter)


@pytest.mark.parametrize("shape", shapes(list(SHAPES)[:5]))
def test_the_model_as_its_own_draft_is_always_right_with_any_sampling(tiny, shape):
    model, settings = tiny(**SHAPES[shape][0]), SHAPES[shape][1]
    engine, _ = drafting_engine(model, model, **settings)
    run(engine, random_jobs(random.Random(1)), None)
    assert engine.scheduler.totals.accepted_tokens == engine.scheduler.totals.draft_tokens > 150


@pytest.mark.parametrize("shape", shapes(["llama", "gemma"]))
def test_after_any_rejection_a_draft_is_what_the_draft_model_would_generate(tiny, shape):
    model, rng = tiny(**SHAPES[shape][0]), random.Random(0)
    plain, (_, drafter) = make_engine(model, **OFF), drafting_engine(model, model)
    how, prompt = {"temperature": 0.8, "frequency_penalty": 2.0}, PROMPTS[1]
    request = Request("", [*prompt], len(prompt), SamplingParams(500, **how))
    for _ in range(15):
        drafter.catch_up([request])
        [draft] = drafter.propose([request], [5])
        outputs = request.output_ids
        assert [outputs + draft] == generate(plain, [prompt], len(outputs) + 5, outputs, **how)
        # Steps without a draft may follow, and add tokens that the drafter has not seen.
        request.tokens += draft[: rng.randint(0, 5)] + rng.sample(range(256), rng.choice([1, 2, 9]))


def record_rows(drafter):
    """A list that gains the number of rows of each of the draft model's steps."""
    rows, run_step = [], drafter._runner.run

    def counted(step, token_ids, sampled):
        rows.append(len(token_ids))
        return run_step(step, token_ids, sampled)

    drafter._runner.run = counted
    return rows


def test_a_long_prompt_is_read_in_chunks_while_other_streams_go_on(tiny):
    engine, drafter = drafting_engine(tiny(), tiny(), max_draft_tokens=1)
    short = Request("", [5], 1, SamplingParams(300))
    long = Request("", random_tokens(500, 0), 500, SamplingParams(200))
    rows, chunk_size = record_rows(drafter), drafter.limits.chunk_size
    engine.scheduler.add(short)
    engine.scheduler.add(long)
    gains = []
    while 2 not in gains:  # Until the long request has had a draft.
        engine.scheduler.start_queued_requests()
        before, rows[:] = (len(short.tokens), len(long.tokens)), []
        engine.run_batch()
        assert sum(rows) <= chunk_size + 2 * 8
        assert len(short.tokens) == before[0] + 2 or not gains
        gains.append(len(long.tokens) - before[1])
    assert gains.count(1) >= 500 // chunk_size


def test_a_long_prompt_is_not_read_for_a_short_output(tiny):
    engine, drafter = drafting_engine(tiny(), tiny())
    rows, prompt = record_rows(drafter), random_tokens(600, 0)
    generate(engine, [prompt], 20)
    # A high limit says little of an output's length.
    engine.scheduler.add(request := Request("", [*prompt], 600, SamplingParams(1000)))
    while len(request.output_ids) < 20:
        engine.scheduler.start_queued_requests()
        engine.run_batch()
    assert not rows


def test_a_request_that_does_not_fit_in_the_pool_gets_no_drafts_until_it_does(tiny):
    _, drafter = drafting_engine(tiny(), tiny(), max_total_tokens=48, page_size=16)
    first, second = (Request("", [*PROMPTS[1]], 19, SamplingParams(99)) for _ in range(2))

    def draft_lengths(*requests):
        drafter.catch_up(requests)
        return list(map(len, drafter.propose(requests, [4] * len(requests))))

    assert draft_lengths(first, second) == [4, 0]
    drafter.release(first)
    assert draft_lengths(second) == [4]
    second.tokens += [7] * 28
    assert draft_lengths(second) == [2]  # The pool ends within the draft.
    second.tokens += [7] * 2
    assert draft_lengths(second) == [0]
    assert drafter.num_free_pages == 3


def test_the_draft_models_pool_comes_out_of_the_same_memory(tiny, monkeypatch):
    monkeypatch.setattr(sizing, "available_memory_bytes", lambda: 16 << 20)
    alone = make_engine(tiny(), max_total_tokens=None).memory
    engine, drafter = drafting_engine(tiny(), tiny(), max_total_tokens=None)
    num_pages = alone.num_bytes // alone.group.page_bytes // 2
    assert engine.memory.num_bytes // alone.group.page_bytes == num_pages
    assert drafter.limits.num_pages == num_pages


def test_a_shorter_context_ends_the_drafts(tiny):
    totals = assert_same_output(tiny(), tiny(max_position_embeddings=30))
    assert 0 < totals.accepted_tokens == totals.draft_tokens <= 24 + 12


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_in_the_draft_model_fails_no_request(tiny, tmp_path, temperature):
    def spoil(tensors):
        tensors[EMBEDDING][PROMPTS[1][3]] = torch.nan

    draft = edited(tiny(), tmp_path / "draft", spoil)
    totals = assert_same_output(tiny(), draft, how={"temperature": temperature})
    assert 0 < totals.accepted_tokens < 2 * 24


@pytest.mark.parametrize("sizes", [(VOCAB_SIZE, 320), (320, VOCAB_SIZE)])
def test_the_vocabularies_may_be_padded_to_different_sizes(tiny, sizes):
    model, draft = (tiny(vocab_size=size) for size in sizes)
    last = sizes[0] - 1
    how = {"temperature": 1, "logit_bias": ((last, 3.0),), "repetition_penalty": 1.2}
    totals = assert_same_output(model, draft, [[5, last, 9]], how=how)
    assert totals.draft_tokens > 20


@pytest.mark.slow
def test_a_quantized_gguf_file_drafts_for_a_safetensors_model(tiny, tmp_path):
    model = tiny(**WIDE)
    totals = assert_same_output(model, write_gguf(model, tmp_path / "draft.gguf", "Q8_0"))
    assert totals.accepted_tokens > 30


def test_a_draft_model_that_cannot_work_is_refused_with_the_reason(tiny, tmp_path):
    other = Model(shutil.copytree(tiny().folder, tmp_path / "other"))
    swap_tokens(other, "a", "b")
    reasons = {
        other: r"another vocabulary .* token \d+ is 'b', not 'a'",
        tiny(**AUX_GROUP_MODELS["granite"]): "recurrent layers",
        Model(tmp_path / "missing"): "does not exist",
    }
    for draft, reason in reasons.items():
        with pytest.raises(ConfigError, match=f"^--speculative-draft-model-path: .*{reason}"):
            drafting_engine(tiny(), draft)


@pytest.mark.parametrize("settings", [{"prefill_only": True}, OFF])
def test_a_worker_that_will_not_draft_does_not_open_the_draft_model(tiny, tmp_path, settings):
    engine = make_engine(tiny(), speculative_draft_model_path=str(tmp_path / "missing"), **settings)
    assert engine.scheduler.speculator is None


def test_the_draft_model_computes_on_the_targets_threads_and_replays_its_steps(tiny):
    engine, drafter = drafting_engine(tiny(), tiny(seed=1))
    generate(engine, PROMPTS[:1], 8)
    target, draft = engine.runner._stage, drafter._runner._stage
    assert draft._replay._kernels is target._replay._kernels
    assert (draft.cores, draft.watchdog) == (target.cores, engine.watchdog)
    assert 1 in draft._replay._steps


@pytest.mark.slow
def test_the_cuda_backend_runs_a_draft_model(tiny):
    """Triton reads TRITON_INTERPRET on import, so the check runs in a process of its own."""
    command = [sys.executable, "-m", "tests.engine.speculation.cuda_draft_check", tiny().folder]
    subprocess.run(command, env=environment(TRITON_INTERPRET="1"), check=True, timeout=600)
