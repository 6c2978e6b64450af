// The AVX-512 intrinsics that the kernels use, lane by lane, as Intel's manual defines them.
// With this header first on the path, the 16-lane kernels build and run unchanged on any CPU.
#pragma once

#include <cmath>
#include <cstdint>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef int8_t __m128i __attribute__((vector_size(16)));
typedef int32_t __m512i __attribute__((vector_size(64)));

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

__attribute__((noinline)) inline __m512i _mm512_cvtepi8_epi32(__m128i bytes) {
  __m512i out;
  for (int i = 0; i < 16; ++i) out[i] = bytes[i];
  return out;
}

inline __m512 _mm512_cvtepi32_ps(__m512i x) { return __builtin_convertvector(x, __m512); }

__attribute__((noinline)) inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  auto widen = [](uint32_t bits) { return __builtin_bit_cast(float, bits << 16); };
  for (int i = 0; i < 16; ++i)
    for (int j : {2 * i + 1, 2 * i}) sum[i] = std::fma(widen(a[j]), widen(b[j]), sum[i]);
  return sum;
}

typedef uint8_t UnsignedBytes __attribute__((vector_size(64)));
typedef int8_t SignedBytes __attribute__((vector_size(64)));
typedef int16_t SignedShorts __attribute__((vector_size(64)));

__attribute__((noinline)) inline __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  for (int i = 0; i < 64; ++i) sum[i / 4] += ((UnsignedBytes)a)[i] * ((SignedBytes)b)[i];
  return sum;
}

__attribute__((noinline)) inline __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  SignedShorts out;
  for (int i = 0; i < 64; i += 2) {
    int sum = ((UnsignedBytes)a)[i] * ((SignedBytes)b)[i] + ((UnsignedBytes)a)[i + 1] * ((SignedBytes)b)[i + 1];
    out[i / 2] = sum > 32767 ? 32767 : sum < -32768 ? -32768 : sum;
  }
  return (__m512i)out;
}

__attribute__((noinline)) inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  __m512i out = {};
  for (int i = 0; i < 32; ++i) out[i / 2] += ((SignedShorts)a)[i] * ((SignedShorts)b)[i];
  return out;
}

inline __m512i _mm512_broadcast_i32x4(__m128i quarter) {
  SignedBytes out;
  for (int i = 0; i < 64; ++i) out[i] = quarter[i % 16];
  return (__m512i)out;
}

__attribute__((noinline)) inline __m512i _mm512_shuffle_epi8(__m512i table, __m512i indices) {
  UnsignedBytes out;
  for (int i = 0; i < 64; ++i) {
    int index = ((UnsignedBytes)indices)[i];
    out[i] = index & 128 ? 0 : ((UnsignedBytes)table)[i / 16 * 16 + index % 16];
  }
  return (__m512i)out;
}
