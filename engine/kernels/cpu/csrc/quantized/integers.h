// INT4 and INT8, which kernels/blocks.py defines. A block is any number of runs: a float32 scale, a
// float32 offset, then the codes.
#pragma once

#include "block.h"

template <int CodeBits>
struct Integers : FormatDefaults {
  // The stored formats have no zero point. Centering the codes keeps a run's sums small, and `adjust`
  // changes the offset to make up for it.
  static constexpr int kBits = CodeBits, kZeroPoint = 1 << (kBits - 1), kRuns = 0;
  static constexpr bool kHasOffsets = true;
  static bool is_float16(int64_t) { return false; }

  static void adjust(uint8_t* bytes) {
    float offset = read_as<float>(bytes + 4) - kZeroPoint * read_as<float>(bytes);
    std::memcpy(bytes + 4, &offset, sizeof offset);
  }

  PackedBlock block;
  KV_INLINE void read(PackedBlock next) { block = next; }
  KV_INLINE Bits codes(int run, int word) const {
    return kBits == 4 ? split_nibbles(block, 8 + 16 * run, word) : block.words(8 + 32 * run + 4 * word);
  }
  KV_INLINE Vec scale(int) const { return (Vec)block.words(0); }
  KV_INLINE Vec offset(int) const { return (Vec)block.words(4); }
};
