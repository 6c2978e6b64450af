// The three AVX-512 intrinsics that the kernels use, lane by lane, as Intel's manual defines them.
// With this header first on the path, the 16-lane kernels build and run unchanged on any CPU.
#pragma once

#include <cmath>
#include <cstdint>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));

__attribute__((noinline)) inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

__attribute__((noinline)) inline __m512 _mm512_cvtph_ps(__m256i halves) {
  __m512 out;
  for (int i = 0; i < 16; ++i) {
    int exponent = halves[i] >> 10 & 31, fraction = halves[i] & 1023;
    float size = exponent == 31 ? NAN
                 : exponent     ? std::ldexp(1024.f + fraction, exponent - 25)
                                : std::ldexp(float(fraction), -24);
    out[i] = halves[i] >> 15 ? -size : size;
  }
  return out;
}

__attribute__((noinline)) inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  auto widen = [](uint32_t bits) { return __builtin_bit_cast(float, bits << 16); };
  for (int i = 0; i < 16; ++i)
    for (int j : {2 * i + 1, 2 * i}) sum[i] = std::fma(widen(a[j]), widen(b[j]), sum[i]);
  return sum;
}
