"""The C++ sampling kernel, in each instruction set, against the reference."""

import math
import random

import pytest

from kvrelay.engine.sampling import cpu_kernel
from kvrelay.engine.sampling.cpu_kernel import draw_for
from kvrelay.engine.sampling.draw import sample
from kvrelay.engine.sampling.params import SamplingParams
from tests.support.engines import generate, make_engine
from tests.support.needs import need_compiler
from tests.support.sampling import (
    assert_extreme_noise_is_exact,
    assert_only_rows_of_numbers_give_a_token,
    varied_rows,
)


@pytest.mark.parametrize(("count", "vocab_size"), [(9, 1), (60, 7), (60, 512), (150, 11_001)])
def test_tokens_are_the_references_whatever_the_batch_and_threads(make_kernels, count, vocab_size):
    rng, (logits, _) = random.Random(0), varied_rows(count, vocab_size)
    logits[::7, 1::2] = logits[1::7, 3:] = -math.inf
    logits[2::7] = logits[2::7].round().clamp(max=4)  # Many tokens tie, even for the first place.
    ways = [0, 0.3, 1, 4, 1e300], [0, 0, 1, 5, 40, 700], [1, 1, 1e-9, 0.43, 0.97]
    all_params = [
        SamplingParams(1, *map(rng.choice, ways), row, row % 3, min_p=rng.choice([0, 0, 0.05, 1]))
        for row in range(count)
    ]
    positions = list(range(count))
    expected = sample(logits, all_params, positions)
    assert draw_for(make_kernels(3))(logits, all_params, positions) == expected
    draw = draw_for(make_kernels(1))
    assert [draw(logits[row, None], [all_params[row]], [row])[0] for row in positions] == expected


def test_the_smallest_and_the_largest_noise_are_exact(make_kernels, monkeypatch):
    draw = draw_for(make_kernels(1))
    assert_extreme_noise_is_exact(lambda *rows: draw(*rows, [0, 0]), cpu_kernel, monkeypatch)


def test_only_rows_of_numbers_give_a_token(make_kernels):
    assert_only_rows_of_numbers_give_a_token(draw_for(make_kernels()))


def test_an_engine_on_the_cpp_kernels_samples_with_the_kernel(tiny, monkeypatch):
    need_compiler()
    monkeypatch.setattr(cpu_kernel, "_sample", lambda _, logits, *rest: [42] * len(logits))
    assert generate(make_engine(tiny()), [[1, 2]], 3, temperature=1) == [[42] * 3]
