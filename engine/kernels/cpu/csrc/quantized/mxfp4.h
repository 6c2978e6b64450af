// MXFP4, which kernels/blocks.py defines. A block is one run: a bfloat16 scale, then 16 bytes of 4-bit floats.
#pragma once

#include "block.h"

struct Mxfp4 : FormatDefaults {
  // Twice a 4-bit float is a whole number from -12 to 12, which serves as the code.
  static constexpr int kBits = 5, kZeroPoint = 12, kRuns = 1;
  static bool is_float16(int64_t at) { return at == 0; }

  PackedBlock block;
  KV_INLINE void read(PackedBlock next) { block = next; }
  KV_INLINE Bits codes(int, int word) const {
    static constexpr uint8_t kCodes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up_bytes(kCodes, split_nibbles(block, 2, word));
  }
  KV_INLINE Vec scale(int) const { return (Vec)(__builtin_convertvector(read_as<Shorts>(block.start), Bits) << 16); }
};
