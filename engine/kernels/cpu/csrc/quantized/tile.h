// The inner loop of the quantized product. A *tile* is up to kRows rows of x by kStrips strips of the
// weights. A row is one token. block.h defines strips, and kernels/blocks.py defines runs and codes. A
// *word* is four codes, one in each byte.
#pragma once

#include "activations.h"
#include "block.h"

constexpr int kRows = 8, kStrips = kRegisters == 32 ? 2 : 1;  // The size of a full tile.

// The weights of a tile.
struct Strips {
  const char* starts[kStrips];
  int64_t blocks, block_runs, block_stride;  // `block_stride` is the bytes of one block of a strip.
};

// What a tile prefetches while it computes: `pace` bytes from each of `starts` for every run.
struct Prefetch {
  const char* starts[kStrips];
  int64_t pace;
};

// Sums the products of `Words` words of weight codes, from `codes(strip, word)`, and of x's codes, from
// word `first` on. `ZeroPoint` is subtracted from each weight code.
template <int Words, int ZeroPoint, int Rows, class Codes>
KV_INLINE void integer_sums(PartialSums (&sums)[Rows][kStrips], const ActivationRun* x, int first, Codes codes) {
  KV_UNROLL for (int r = 0; r < Rows; ++r) {
    uint32_t code_sum = Words == kRun / 4 ? x[r].code_sum : x[r].half_code_sums[first / Words];
    PartialSums start = (PartialSums)(Bits{} + code_sum) * PartialSum(ZeroPoint);
    KV_UNROLL for (int s = 0; s < kStrips; ++s) sums[r][s] = start;
  }
  KV_UNROLL for (int word = first; word < first + Words; ++word) {
    Bits weights[kStrips];
    KV_UNROLL for (int s = 0; s < kStrips; ++s) weights[s] = codes(s, word);
    KV_UNROLL for (int r = 0; r < Rows; ++r) {
      Bits x_codes = Bits{} + x[r].codes[word];
      KV_UNROLL for (int s = 0; s < kStrips; ++s)
        sums[r][s] = (PartialSums)in_register_now((Vec)add_byte_products(sums[r][s], weights[s], x_codes));
    }
  }
}

// Adds one run's products to `totals`. `x` has that run of each row.
template <int Rows, class Format>
KV_INLINE void add_run(Vec (*totals)[kStrips], const ActivationRun* x, const Format (&weights)[kStrips], int run) {
  constexpr int kWords = kRun / 4 / Format::kScalesPerRun;
  // 8-bit codes would overflow 16-bit sums, so their high and low nibbles are summed apart.
  constexpr bool kByNibbles = Format::kBits == 8 && !kWideSums;
  // Where weight codes are read as signed, flipping an 8-bit code's top bit subtracts its zero point, 128.
  constexpr bool kFlipped = Format::kBits == 8 && kSignedCodes;
  auto codes = [&](int s, int word) KV_INLINE_LAMBDA { return weights[s].codes(run, word) ^ (kFlipped ? 0x80808080 : 0); };
  auto high_nibbles = [&](int s, int word) KV_INLINE_LAMBDA { return byte_bits<4>(codes(s, word), 4); };
  auto low_nibbles = [&](int s, int word) KV_INLINE_LAMBDA { return byte_bits<4>(codes(s, word), 0); };

  KV_UNROLL for (int part = 0; part < Format::kScalesPerRun; ++part) {
    PartialSums sums[Rows][kStrips], high_sums[Rows][kStrips];
    if constexpr (kByNibbles) {
      integer_sums<kWords, Format::kZeroPoint / 16>(high_sums, x, 0, high_nibbles);
      asm volatile("" ::: "memory");  // Forces the second pass to load its operands again, and not to keep them.
      integer_sums<kWords, 0>(sums, x, 0, low_nibbles);
    } else {
      integer_sums<kWords, kFlipped ? 0 : Format::kZeroPoint>(sums, x, part * kWords, codes);
    }
    KV_UNROLL for (int s = 0; s < kStrips; ++s) {
      Vec scale = weights[s].scale(run * Format::kScalesPerRun + part), offset;
      if constexpr (Format::kHasOffsets) offset = weights[s].offset(run);
      KV_UNROLL for (int r = 0; r < Rows; ++r) {
        Ints sum = widen(sums[r][s]);
        if constexpr (kByNibbles) sum += 16 * widen(high_sums[r][s]);
        Vec total = multiply_add(to_floats(sum), scale * x[r].scale, totals[r][s]);
        if constexpr (Format::kHasOffsets) total = multiply_add(offset, splat(x[r].sum), total);
        totals[r][s] = in_register_now(total);
      }
    }
  }
}

// Computes one tile. `x` is [run][row].
template <int Rows, class Format>
__attribute__((noinline)) void tile(const Strips& strips, const ActivationRun* x, const Prefetch& ahead,
                                    Vec (*out)[kStrips]) {
  Vec totals[Rows][kStrips] = {};
  Format weights[kStrips];
  int64_t prefetched = 0;
  auto next_run = [&](int run) KV_INLINE_LAMBDA {
    // A tile of few rows prefetches what it is about to read, and so prefetches into L1 (3) and not L2 (2).
    for (int64_t line = 0; line < ahead.pace; line += 64)
      KV_UNROLL for (const char* start : ahead.starts) __builtin_prefetch(start + prefetched + line, 0, Rows < kRows ? 3 : 2);
    add_run<Rows>(totals, x, weights, run);
    x += Rows, prefetched += ahead.pace;
  };
  for (int64_t block = 0; block < strips.blocks; ++block) {
    KV_UNROLL for (int s = 0; s < kStrips; ++s) weights[s].read({strips.starts[s] + block * strips.block_stride});
    if constexpr (Rows == 1 && Format::kRuns) {  // Unrolling makes the shifts constants, which saves instructions.
      KV_UNROLL for (int run = 0; run < Format::kRuns; ++run) next_run(run);
    } else {
      const int runs = Format::kRuns ? Format::kRuns : strips.block_runs;
      _Pragma("GCC unroll 1") for (int run = 0; run < runs; ++run) next_run(run);
    }
  }
  KV_UNROLL for (int r = 0; r < Rows; ++r)
    KV_UNROLL for (int s = 0; s < kStrips; ++s) out[r][s] = totals[r][s];
}
