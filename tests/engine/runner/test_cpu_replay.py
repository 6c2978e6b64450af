from unittest import mock

import pytest
import torch

from kvrelay.engine.kernels.choose import cpu_kernels
from kvrelay.engine.kernels.cpu.recording import Recording
from kvrelay.engine.runner import cpu_replay
from tests.support.engines import logits_of, make_engine
from tests.support.models import random_tokens
from tests.support.needs import need_compiler

PROMPTS = [random_tokens(length, length) for length in (1, 3, 21)]


@pytest.mark.parametrize(
    ("family", "settings", "replays"),
    [
        ("llama", {}, True),
        ("mistral", {"dtype": "bfloat16", "quantization": "q4_0", "kv_cache_dtype": "int8"}, True),
        ("qwen3", {"pp_size": 2}, True),
        ("qwen3_5_moe_text", {}, True),
        ("gpt_oss", {"dtype": "bfloat16", "quantization": "q4_0", "kv_cache_dtype": "int8"}, True),
        ("llama", {"tp_size": 2}, False),
        ("gemma3_text", {}, False),
        ("granitemoehybrid", {}, False),
    ],
)
def test_replayed_steps_have_the_bits_of_steps_run_in_python(tiny, family, settings, replays):
    need_compiler()

    def logits():
        engine = make_engine(tiny(family), chunked_prefill_size=4, page_size=4, **settings)
        return torch.stack([row for rows in logits_of(engine, PROMPTS, 9)[1] for row in rows])

    with mock.patch.object(cpu_replay, "_MAX_ROWS", 0):
        expected = logits()
    with mock.patch.object(Recording, "replay", autospec=True, side_effect=Recording.replay) as spy:
        assert torch.equal(logits(), expected)
    assert spy.called == replays


def test_a_recording_is_complete_only_if_replayable_kernels_did_all_the_work():
    need_compiler()
    kernels, x = cpu_kernels("auto", 1), torch.randn(2, 8)
    recording = Recording(kernels, lambda: kernels.silu_mul(kernels.gelu_mul(x)))
    x.normal_()
    recording.replay()
    assert torch.equal(recording.output, kernels.silu_mul(kernels.gelu_mul(x)))
    assert not Recording(kernels, lambda: kernels.silu_mul(x).mul_(2)).is_complete
    assert not Recording(kernels, lambda: kernels.library.kv_current_cpu()).is_complete
