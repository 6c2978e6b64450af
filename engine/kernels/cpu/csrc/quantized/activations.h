// Quantizes a row of activations to 8 bits, in runs of 32 that each have their own scale.
//
// A run depends on nothing outside it, so a row has the same codes in any batch.
#pragma once

#include "byte_dot.h"

constexpr int kRun = 32;

struct ActivationRun {
  uint32_t codes[kRun / 4];  // Four signed bytes each. An activation is its code times `scale`.
  float scale;
  // Negated sums, with which the kernel applies a format's offset and zero point once for each run. `sum` is
  // minus the sum of the rounded activations. The other two are minus the sums of the codes, of the whole
  // run and of each half, laid out as one lane of `PartialSums`.
  float sum;
  uint32_t code_sum, half_code_sums[2];
};

KV_INLINE void quantize_run(const float* x, ActivationRun& run) {
  // Compared as integers, a NaN is the largest magnitude, so a NaN reaches the scale and the product.
  int32_t largest = 0;
  for (int i = 0; i < kRun; ++i) largest = std::max(largest, read_as<int32_t>(x + i) & 0x7fffffff);
  run.scale = read_as<float>(&largest) / 127.f;
  float inverse = run.scale < 0x1p-126f ? 0.f : 1.f / run.scale;

  int8_t codes[kRun];
  for (int i = 0; i < kRun; ++i) {
    float rounded = x[i] * inverse + 0x1.8p23f;  // The addition leaves the nearest integer in the low bits.
    codes[i] = read_as<int32_t>(&rounded);
  }
  std::memcpy(run.codes, codes, kRun);

  int sums[2][2] = {};  // [half of the run][first or second pair of a lane's four codes]
  for (int i = 0; i < kRun; ++i) sums[i / 16][i / 2 % 2] -= codes[i];
  auto as_lane = [](int first, int second) -> uint32_t {
    return kWideSums ? first + second : uint16_t(first) | uint32_t(second) << 16;
  };
  for (int half : {0, 1}) run.half_code_sums[half] = as_lane(sums[half][0], sums[half][1]);
  run.code_sum = as_lane(sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]);
  run.sum = run.scale * (sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1]);
}
