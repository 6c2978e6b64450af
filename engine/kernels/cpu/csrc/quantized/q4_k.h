// GGUF's Q4_K. A block is eight runs: two float16 factors, 12 bytes with a 6-bit scale and a 6-bit
// offset for each run, then 128 bytes of 4-bit codes. The first factor multiplies the scales, and the
// second the offsets. Two runs share 32 bytes of codes, with the first run in the low nibbles.
#pragma once

#include "block.h"

struct Q4_K : FormatDefaults {
  static constexpr int kBits = 4, kZeroPoint = 0, kRuns = 8;
  static constexpr bool kHasOffsets = true;
  static bool is_float16(int64_t at) { return at < 4; }

  PackedBlock block;
  Vec scales[kRuns], offsets[kRuns];

  KV_INLINE void read(PackedBlock next) {
    block = next;
    read_six_bits(block.float16s(0), block.words(4), byte_bits<4>(block.words(12), 0), scales);
    read_six_bits(block.float16s(2), block.words(8), byte_bits<4>(block.words(12), 4), offsets);
  }
  KV_INLINE Bits codes(int run, int word) const { return nibbles(16, run, word); }
  KV_INLINE Vec scale(int run) const { return scales[run]; }
  KV_INLINE Vec offset(int run) const { return offsets[run]; }

  // Reads from the 128 bytes of 4-bit codes at `at`.
  KV_INLINE Bits nibbles(int64_t at, unsigned run, int word) const {
    return byte_bits<4>(block.words(at + run / 2 * 32 + 4 * word), run % 2 * 4);
  }

  // Decodes eight 6-bit scales or offsets. Byte i of `first` has run i's value in its low six bits, and the
  // top two bits of run i + 4's value above them. Byte i of `low_bits` has the rest of run i + 4's value.
  static KV_INLINE void read_six_bits(Vec factor, Bits first, Bits low_bits, Vec* out) {
    Bits second = low_bits | byte_bits<2, 4>(first, 6);
    KV_UNROLL for (int run = 0; run < kRuns; ++run)
      out[run] = factor * to_floats((Ints)((run < 4 ? first : second) >> run % 4 * 8 & 63));
  }
};
