// GGUF's Q6_K. A block is eight runs: 128 bytes with the codes' low four bits, 64 bytes with their top
// two bits, a signed byte of scale for each half run, then a float16 factor for the scales.
//
// Four runs share 64 bytes of low bits, where the first two runs have the low nibbles. The
// same four runs share 32 bytes of top bits.
#pragma once

#include "block.h"

struct Q6_K : FormatDefaults {
  static constexpr int kBits = 6, kZeroPoint = 32, kRuns = 8, kScalesPerRun = 2;
  static bool is_float16(int64_t at) { return at == 208; }

  PackedBlock block;
  Vec scales[kRuns * kScalesPerRun];

  KV_INLINE void read(PackedBlock next) {
    block = next;
    Vec factor = block.float16s(208);
    KV_UNROLL for (int i = 0; i < kRuns * kScalesPerRun; ++i)
      scales[i] = factor * to_floats((Ints)(block.words(192 + i / 4 * 4) << (24 - i % 4 * 8)) >> 24);
  }
  KV_INLINE Bits codes(unsigned run, int word) const {
    Bits low = block.words(run / 4 * 64 + run % 2 * 32 + 4 * word), top = block.words(128 + run / 4 * 32 + 4 * word);
    return byte_bits<4>(low, run / 2 % 2 * 4) | byte_bits<2, 4>(top, run % 4 * 2);
  }
  KV_INLINE Vec scale(int index) const { return scales[index]; }
};
