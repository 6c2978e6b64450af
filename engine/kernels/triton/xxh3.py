"""XXH3-64 with its default secret, for inputs of more than 240 bytes, as a Triton kernel.

`memory/checksums.py` uses it to checksum KV on a GPU. Each input is a *block*: one layer and one KV
head of a page.

The other names follow the specification, xxHash's doc/xxhash_spec.md. A *lane* is 8 bytes of input,
and a *stripe* is 8 lanes. After each *round* of 16 stripes, which the specification calls a block,
the 8 accumulators are scrambled. The *secret* is a public constant of the algorithm.
"""

# mypy: disable-error-code="untyped-decorator"

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
    "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
    "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
    "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
    "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_PRIME32_1, _PRIME64_1, _AVALANCHE_PRIME = 0x9E3779B1, 0x9E3779B185EBCA87, 0x165667919E3779F9
_FIRST_ACCUMULATORS = (
    *(0xC2B2AE3D, _PRIME64_1, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9),
    *(0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, _PRIME32_1),
)
# Where each part of `constants` starts. The secret itself comes first.
_SCRAMBLE_KEYS, _LAST_KEYS, _MERGE_KEYS = tl.constexpr(16), tl.constexpr(24), tl.constexpr(32)
_ACCUMULATORS, _PRIMES = tl.constexpr(40), tl.constexpr(48)


def constants(device: torch.device) -> Tensor:
    """The table of 64-bit numbers that `hash_blocks` reads."""
    numbers = [*_FIRST_ACCUMULATORS, _PRIME32_1, _PRIME64_1, _AVALANCHE_PRIME]
    table = _SECRET + _SECRET[121:185] + _SECRET[11:75] + np.array(numbers, "<u8").tobytes()
    return torch.frombuffer(bytearray(table), dtype=torch.int64).to(device)


@triton.jit
def _unsigned(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.uint64, bitcast=True)


@triton.jit
def _lanes(block: tl.tensor, at: tl.tensor, BLOCK_BYTES: tl.constexpr) -> tl.tensor:
    """Loads the 8 bytes that start at each 32-bit word `at`, with zeros past the block's end."""
    low = tl.load(block + at, mask=at < BLOCK_BYTES // 4, other=0)
    high = tl.load(block + at + 1, mask=at + 1 < BLOCK_BYTES // 4, other=0)
    low, high = low.to(tl.uint32, bitcast=True), high.to(tl.uint32, bitcast=True)
    return low.to(tl.uint64) | (high.to(tl.uint64) << 32)


@triton.jit
def _terms(
    block: tl.tensor, stripe: tl.tensor, lane: tl.tensor, keys: tl.tensor, BLOCK_BYTES: tl.constexpr
) -> tl.tensor:
    """What the stripe that starts at word `stripe` adds to each lane's accumulator."""
    keyed = _lanes(block, stripe + 2 * lane, BLOCK_BYTES) ^ keys
    product = keyed.to(tl.uint32).to(tl.uint64) * (keyed >> 32)
    return product + _lanes(block, stripe + 2 * (lane ^ 1), BLOCK_BYTES)


@triton.jit(do_not_specialize=["blocks_per_page"])
def hash_blocks(
    words: tl.tensor,
    page_starts: tl.tensor,
    block_offsets: tl.tensor,
    table: tl.tensor,
    hashes: tl.tensor,
    blocks_per_page: int,
    BLOCK_BYTES: tl.constexpr,
    HASHED_BYTES: tl.constexpr,
) -> None:
    """Each program hashes one block, padded with zeros to HASHED_BYTES. Offsets count int32s."""
    tl.static_assert(BLOCK_BYTES % 4 == 0)
    # A stripe is 64 bytes (16 words), and a round 1024 bytes (256 words). The - 1 leaves out the
    # last stripe, which is hashed separately with keys of its own.
    ROUNDS: tl.constexpr = (HASHED_BYTES - 1) // 1024
    STRIPES_LEFT: tl.constexpr = (HASHED_BYTES - 1) % 1024 // 64
    index = tl.program_id(0)
    block = words + tl.load(page_starts + index // blocks_per_page)
    block += tl.load(block_offsets + index % blocks_per_page)
    lane, stripes = tl.arange(0, 8), tl.arange(0, 16)[:, None]
    keys = _unsigned(table + stripes + lane[None, :])
    scramble_keys, prime = _unsigned(table + _SCRAMBLE_KEYS + lane), _unsigned(table + _PRIMES)

    sums = _unsigned(table + _ACCUMULATORS + lane)
    for number in range(ROUNDS):
        sums += tl.sum(
            _terms(block, 256 * number + 16 * stripes, lane[None, :], keys, BLOCK_BYTES), 0
        )
        sums = (sums ^ (sums >> 47) ^ scramble_keys) * prime
    terms = _terms(block, 256 * ROUNDS + 16 * stripes, lane[None, :], keys, BLOCK_BYTES)
    sums += tl.sum(terms * (stripes < STRIPES_LEFT).to(tl.uint64), 0)
    last_keys = _unsigned(table + _LAST_KEYS + lane)
    sums += _terms(block, HASHED_BYTES // 4 - 16, lane, last_keys, BLOCK_BYTES)

    even, odd = tl.split(tl.reshape(sums ^ _unsigned(table + _MERGE_KEYS + lane), (4, 2)))
    merged = tl.sum((even * odd) ^ tl.umulhi(even, odd), 0)
    merged += _unsigned(table + _PRIMES + 1) * HASHED_BYTES
    merged = (merged ^ (merged >> 37)) * _unsigned(table + _PRIMES + 2)
    tl.store(hashes + index, (merged ^ (merged >> 32)).to(tl.int64, bitcast=True))
