import numpy as np
import pytest

from kvrelay.engine.sampling.noise import noise_keys, token_noise
from tests.support.sampling import assert_chi_squared_fits, key_that_gives

TOKENS = np.arange(250_000, dtype=np.uint32)


def assert_independent(first, second):
    """Both are exponential noise. Their pairs must fill a grid of 16 by 16 quantiles evenly."""
    rows, columns = ((np.exp(-noise) * 16).astype(int) for noise in (first, second))
    counts = np.bincount(rows * 16 + columns, minlength=256)
    assert_chi_squared_fits(counts, np.full(256, len(first) / 256))


def test_noise_is_exponential_far_into_both_tails():
    edges = np.array([0, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1, 3, 6, 9, 12, np.inf])
    keys = noise_keys((0, 0, position) for position in range(12))
    counts = sum(np.histogram(token_noise(key, TOKENS), edges)[0] for key in keys)
    assert_chi_squared_fits(counts, -np.diff(np.exp(-edges)) * len(keys) * len(TOKENS))


def test_noise_is_never_zero_or_infinite():
    least, most = (token_noise(key_that_gives(0, x, x), TOKENS[:1])[0] for x in (0, 2**32 - 1))
    assert (least, most) == pytest.approx((2.0**-53, 53 * np.log(2)), rel=1e-12, abs=0)


@pytest.mark.parametrize("neighbor", [(6, 1, 9), (5, 2, 9), (5, 1, 10), (9, 1, 5)])
def test_adjacent_seeds_choices_and_positions_are_independent(neighbor):
    assert_independent(*(token_noise(key, TOKENS) for key in noise_keys([(5, 1, 9), neighbor])))


@pytest.mark.parametrize("distance", [1, 2, 256, 65_536])
def test_the_tokens_of_one_position_are_independent(distance):
    [key] = noise_keys([(0, 0, 0)])
    firsts = TOKENS[TOKENS & distance == 0]
    assert_independent(token_noise(key, firsts), token_noise(key, firsts + distance))
