"""Defines the *noise*: the random numbers that every sampler uses, one for each token.

A sampler draws the token whose probability, divided by its noise, is largest. The noise is
exponentially distributed, so this is the Gumbel-max method: minus its logarithm is Gumbel noise.
Two similar distributions, such as those of a model and its draft model, then mostly give the same
token.

The noise depends only on the seed, the choice index, the position and the token's id. So any worker
can continue a request and get the same tokens. `kernels/cpu/csrc/sampling.cpp` and
`kernels/triton/sampling_kernels.py` compute the same numbers as `token_noise`.
"""

import struct
from collections.abc import Iterable
from hashlib import sha256
from itertools import starmap

import numpy as np
from numpy.typing import NDArray

_SOURCE = struct.Struct("<3Q")


def noise_keys(sources: Iterable[tuple[int, int, int]]) -> NDArray[np.uint32]:
    """For each (seed, choice index, position), a `key` for `token_noise`: three 32-bit words."""
    digests = [sha256(packed).digest()[:12] for packed in starmap(_SOURCE.pack, sources)]
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 3)


def token_noise(key: NDArray[np.uint32], tokens: NDArray[np.uint32]) -> NDArray[np.float64]:
    """The noise of each of `tokens`, which lies between 1e-16 and 37.

    The noise is -log(1 - u), for a uniform number u that is hashed from `key` and the token's id.
    A token of probability p is drawn only if its noise is about as small as p. If u had 32 bits,
    its rounding errors would add up over the many unlikely tokens, so u has 52 bits.
    """
    high = _mix(_mix(tokens + key[0]) ^ key[1])
    low = _mix(high ^ key[2]) >> 12
    uniform = (high + (low + 0.5) * 2.0**-20) * 2.0**-32  # Exact, and never 0 or 1.
    noise: NDArray[np.float64] = -np.log1p(-uniform)
    return noise


def _mix(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's 32-bit finalizer, in which each input bit affects every output bit."""
    words = (words ^ words >> 16) * np.uint32(0x85EBCA6B)
    words = (words ^ words >> 13) * np.uint32(0xC2B2AE35)
    return words ^ words >> np.uint32(16)
