"""Models with window or recurrent layers in one engine, against transformers."""

import pytest
import torch
import transformers

from tests.support.engines import check_logits, generate, logits_of, make_engine
from tests.support.models import AUX_GROUP_MODELS, Model, random_tokens
from tests.support.needs import need_compiler

PROMPTS = [random_tokens(length, 0) for length in (1, 2, 17, 34, 100)]


@pytest.fixture(params=AUX_GROUP_MODELS)
def model(request, tiny):
    return tiny(**AUX_GROUP_MODELS[request.param])


@pytest.mark.parametrize(
    ("page_size", "chunk", "kernels"),
    [(1, 9, "auto"), (5, 7, "auto"), (16, 16, "auto"), (64, 200, "auto"), (16, 40, "torch")],
)
def test_logits_hold_cold_warm_and_in_the_next_turn(model, page_size, chunk, kernels):
    engine = make_engine(
        model, page_size=page_size, chunked_prefill_size=chunk, cpu_kernels=kernels
    )
    # Prefill leaves out a prompt's last token, so `chunk + 2` ends in a chunk of one.
    prompts = [random_tokens(n, 1) for n in (1, 2, page_size + 1, chunk + 2, 130)]
    check_logits(engine, model, prompts)
    outputs, hits = check_logits(engine, model, prompts)
    assert hits >= 128 - page_size
    assert check_logits(engine, model, [[*prompts[-1], *outputs[-1], 5, 6]])[1] >= 128 - page_size


def test_forks_of_one_prefix_leave_it_as_it_was(model):
    engine, stem = make_engine(model, chunked_prefill_size=32), random_tokens(65, 2)
    check_logits(engine, model, [stem], 1)
    for seed in (0, 1):
        forks = [stem + random_tokens(length, seed) for length in (1, 9, 40)]
        assert check_logits(engine, model, forks)[1] == 3 * 64
    check_logits(engine, model, [stem[:40] + random_tokens(9, 0)])  # Where no request has stopped.


@pytest.mark.parametrize("name", AUX_GROUP_MODELS)
def test_logits_hold_after_eviction_and_retraction(tiny, name):
    # With no full layer, only a window beyond a stream's headroom can run a pool dry.
    model = tiny(**AUX_GROUP_MODELS[name] | ({"sliding_window": 70} if name == "mistral" else {}))
    engine = make_engine(model, chunked_prefill_size=8, page_size=4, max_total_tokens=200)
    check_logits(engine, model, PROMPTS, 80)
    assert engine.scheduler.totals.retractions
    generate(engine, [random_tokens(100, seed) for seed in range(1, 7)], 1)
    assert check_logits(engine, model, PROMPTS[-1:])[1] < 96


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("gemma", {"pp_size": 3, "pp_layer_partition": "2,1,1"}),
        ("gemma", {"pp_size": 2, "tp_size": 2}),
        ("gemma", {"tp_size": 2, "cpu_kernels": "torch"}),
        ("granite", {"pp_size": 4}),
        ("granite", {"pp_size": 2, "pp_layer_partition": "3,1", "tp_size": 2}),
    ],
    ids=str,
)
def test_any_shape_equals_transformers(tiny, name, shape):
    model = tiny(**AUX_GROUP_MODELS[name])
    engine = make_engine(model, chunked_prefill_size=16, **shape)
    check_logits(engine, model, PROMPTS)
    assert check_logits(engine, model, PROMPTS)[1] > 0


def test_bfloat16_logits_have_the_same_bits_however_computed(model):
    need_compiler()
    whole = make_engine(model, dtype="bfloat16")
    alone = [logits_of(whole, [prompt], 8)[1][0] for prompt in PROMPTS]
    cut = make_engine(model, dtype="bfloat16", pp_size=2, chunked_prefill_size=7, page_size=5)
    for _ in ("cold", "warm"):
        for one, other in zip(alone, logits_of(cut, PROMPTS, 8)[1], strict=True):
            assert torch.equal(torch.stack(one), torch.stack(other))
    assert cut.scheduler.totals.hit_tokens > 0


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma", {"tie_word_embeddings": True, "attention_bias": True}),
        ("granite", {"position_embedding_type": "rope", "time_step_limit": [0.4, 1.1]}),
        ("granite", {"mamba_conv_bias": False, "mamba_proj_bias": True, "mamba_n_groups": 1}),
    ],
    ids=str,
)
def test_variants_equal_transformers(tiny, name, changes):
    model = tiny(**AUX_GROUP_MODELS[name], **changes)
    check_logits(make_engine(model), model, PROMPTS[-2:])


def test_the_language_model_of_a_gemma_that_sees_images_is_served(tiny, tmp_path):
    text = tiny(**AUX_GROUP_MODELS["gemma"])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text.oracle.config.to_dict(),
        vision_config={**sizes, "num_hidden_layers": 1, "image_size": 16, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.oracle.model.state_dict())
    whole.save_pretrained(tmp_path)
    model = Model(tmp_path)
    check_logits(make_engine(model), model, PROMPTS[-2:])
