// GGUF's Q8_0. A block is one run: a float16 scale, then 32 signed bytes.
#pragma once

#include "block.h"

struct Q8_0 : FormatDefaults {
  static constexpr int kBits = 8, kZeroPoint = 128, kRuns = 1;
  static bool is_float16(int64_t at) { return at == 0; }

  static void adjust(uint8_t* bytes) {
    for (int i = 0; i < 32; ++i) bytes[2 + i] += kZeroPoint;
  }

  PackedBlock block;
  KV_INLINE void read(PackedBlock next) { block = next; }
  KV_INLINE Bits codes(int, int word) const { return block.words(2 + 4 * word); }
  KV_INLINE Vec scale(int) const { return block.float16s(0); }
};
