// A strip whose codes and scales have been widened to bytes and floats, for products that read it many times.
#pragma once

#include "activations.h"
#include "block.h"

// The format that `Format` unpacks to. A block is one run. It gives the same codes and scales, and so
// the same results, as `Format`.
template <class Format>
struct Unpacked {
  static constexpr int kBits = Format::kBits, kZeroPoint = Format::kZeroPoint, kRuns = 1;
  static constexpr int kScalesPerRun = Format::kScalesPerRun;
  static constexpr bool kHasOffsets = Format::kHasOffsets;

  struct Run {
    Bits codes[kRun / 4];
    Vec factors[kScalesPerRun + kHasOffsets];  // The scales, then the offset.
  };

  const Run* current;
  KV_INLINE void read(PackedBlock next) { current = reinterpret_cast<const Run*>(next.start); }
  KV_INLINE Bits codes(int, int word) const { return current->codes[word]; }
  KV_INLINE Vec scale(int index) const { return current->factors[index]; }
  KV_INLINE Vec offset(int) const { return current->factors[kScalesPerRun]; }

  // Unpacks one block of `Format`, which has `count` runs.
  static KV_INLINE void unpack(PackedBlock block, int count, Run* out) {
    Format format;
    format.read(block);
    for (int run = 0; run < count; ++run) {
      KV_UNROLL for (int word = 0; word < kRun / 4; ++word) out[run].codes[word] = format.codes(run, word);
      for (int i = 0; i < kScalesPerRun; ++i) out[run].factors[i] = format.scale(run * kScalesPerRun + i);
      if constexpr (kHasOffsets) out[run].factors[kScalesPerRun] = format.offset(run);
    }
  }
};
