// GGUF's Q5_K: a block of Q4_K with 32 more bytes before its codes. Bit r of extra byte i is the
// fifth bit of the code of weight i in run r.
#pragma once

#include "q4_k.h"

struct Q5_K : Q4_K {
  // GGUF's Q5_K has no zero point. Centering the codes keeps a run's sums within 16 bits.
  static constexpr int kBits = 5, kZeroPoint = 16;

  KV_INLINE Bits codes(int run, int word) const {
    return nibbles(48, run, word) | byte_bits<1, 4>(block.words(16 + 4 * word), run);
  }
  KV_INLINE Vec offset(int run) const { return multiply_add(scales[run], splat(-kZeroPoint), offsets[run]); }
};
