// The packed layout of quantized weights, and the contract of a format. kernels/blocks.py has the terms.
//
// A *strip* is kLanes adjacent outputs, one for each lane of a vector. A strip stores its blocks in
// order. Each block has the fields of the checkpoint's block, in the same order, with every field
// widened to a vector: the field at byte `at` of lane 0 is followed by the same field of lane 1, and
// so on. A field is a float16 or a 32-bit word.
//
// A format is a struct that reads one block of a strip. weight = scale * (code - kZeroPoint) - offset.
//
//   kBits, kZeroPoint   The size of a code, and the code that stands for zero.
//   kHasOffsets         Whether the format has `offset`.
//   kScalesPerRun       1, or 2 if each half of a run of 32 weights has its own scale.
//   kRuns               The runs in a block, or 0 if each matrix has its own number.
//   is_float16(at)      Whether the field at this byte is a float16.
//   adjust(bytes)       Rewrites a checkpoint's block, before it is packed, into a form that is faster to read.
//   read(block)         Starts on a block. The next three functions then read from that block.
//   codes(run, word)    The codes of the weights 4 * word to 4 * word + 3 of a run, one in each byte.
//   scale(index)        The scale of run `index`, or of half run `index`.
//   offset(run)         What is subtracted from each weight of the run. Needed only with kHasOffsets.
#pragma once

#include "byte_dot.h"

// One block of a strip.
struct PackedBlock {
  const char* start;

  KV_INLINE Bits words(int64_t at) const { return read_as<Bits>(start + at * kLanes); }
  KV_INLINE Vec float16s(int64_t at) const { return load(reinterpret_cast<const Half*>(start + at * kLanes)); }
};

// Moves `Count` bits of every byte, from bit `from` on, to bit `To` on, and clears the other bits.
template <int Count, int To = 0>
KV_INLINE Bits byte_bits(Bits words, int from) {
  return words >> from << To & 0x01010101u * ((1 << Count) - 1 << To);
}

// Reads 4-bit codes from the 16 bytes at `at`, whose low nibbles hold a run's first 16 weights.
KV_INLINE Bits split_nibbles(PackedBlock block, int64_t at, int word) {
  return byte_bits<4>(block.words(at + word % 4 * 4), word / 4 * 4);
}

// The parts of the contract that most formats share.
struct FormatDefaults {
  static constexpr bool kHasOffsets = false;
  static constexpr int kScalesPerRun = 1;
  static void adjust(uint8_t*) {}
};
