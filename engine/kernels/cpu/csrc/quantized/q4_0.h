// GGUF's Q4_0. A block is one run: a float16 scale, then 16 bytes of 4-bit codes.
#pragma once

#include "block.h"

struct Q4_0 : FormatDefaults {
  static constexpr int kBits = 4, kZeroPoint = 8, kRuns = 1;
  static bool is_float16(int64_t at) { return at == 0; }

  PackedBlock block;
  KV_INLINE void read(PackedBlock next) { block = next; }
  KV_INLINE Bits codes(int, int word) const { return split_nibbles(block, 2, word); }
  KV_INLINE Vec scale(int) const { return block.float16s(0); }
};
