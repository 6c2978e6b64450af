// GGUF's Q5_0. A block is one run: a float16 scale, 4 bytes with each code's fifth bit, then 16 bytes
// with the codes' low four bits.
#pragma once

#include "block.h"

struct Q5_0 : FormatDefaults {
  static constexpr int kBits = 5, kZeroPoint = 16, kRuns = 1;
  static bool is_float16(int64_t at) { return at == 0; }

  // GGUF keeps the fifth bit of weight i in bit i. Move it to byte i % 4, where `codes` needs it.
  static void adjust(uint8_t* bytes) {
    uint32_t stored = read_as<uint32_t>(bytes + 2), moved = 0;
    for (int i = 0; i < 32; ++i) moved |= (stored >> i & 1) << (i % 4 * 8 + i / 4);
    std::memcpy(bytes + 2, &moved, sizeof moved);
  }

  PackedBlock block;
  KV_INLINE void read(PackedBlock next) { block = next; }
  KV_INLINE Bits codes(int, int word) const {
    return split_nibbles(block, 6, word) | byte_bits<1, 4>(block.words(2), word);
  }
  KV_INLINE Vec scale(int) const { return block.float16s(0); }
};
