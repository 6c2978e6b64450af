// Dot products of bytes, for each instruction set. A 32-bit lane multiplies four unsigned weight codes
// by four signed activation codes.
#pragma once

#include "../simd.h"

typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));

#if defined(KV_VNNI) || defined(KV_NEON_DOT)
// The CPU adds all four products to one 32-bit sum.
typedef uint32_t PartialSum;
#else
// A lane has two 16-bit sums, each for two of the four products. The sums wrap around, so only
// their final values have to fit. `widen` then adds the two.
typedef uint16_t PartialSum;
#endif
typedef PartialSum PartialSums __attribute__((vector_size(4 * kLanes)));
constexpr bool kWideSums = sizeof(PartialSum) == 4;

// NEON reads both operands as signed, so its weight codes must be below 128 or be signed already.
#if defined(KV_NEON_DOT)
constexpr bool kSignedCodes = true;
#else
constexpr bool kSignedCodes = false;
#endif

KV_INLINE PartialSums add_byte_products(PartialSums sums, Bits weights, Bits x) {
#if defined(KV_VNNI) && defined(KV_AVX512)
  return (PartialSums)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
#elif defined(KV_VNNI)
  return (PartialSums)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)x);
#elif defined(KV_NEON_DOT)
  return (PartialSums)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)x);
#elif defined(KV_AVX512)
  return sums + (PartialSums)_mm512_maddubs_epi16((__m512i)weights, (__m512i)x);
#elif defined(KV_AVX2)
  return sums + (PartialSums)_mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
#else
  typedef int16_t Signed __attribute__((vector_size(4 * kLanes)));
  PartialSums even = (PartialSums)((Signed)((PartialSums)x << 8) >> 8), odd = (PartialSums)((Signed)x >> 8);
  return sums + ((PartialSums)weights & 0xff) * even + ((PartialSums)weights >> 8) * odd;
#endif
}

// Returns each lane's whole sum.
KV_INLINE Ints widen(PartialSums sums) {
#if defined(KV_VNNI) || defined(KV_NEON_DOT)
  return (Ints)sums;
#elif defined(KV_AVX512)
  return (Ints)_mm512_madd_epi16((__m512i)sums, (__m512i)(PartialSums{} + 1));
#elif defined(KV_AVX2)
  return (Ints)_mm256_madd_epi16((__m256i)sums, (__m256i)(PartialSums{} + 1));
#else
  return ((Ints)((Bits)sums << 16) >> 16) + ((Ints)sums >> 16);
#endif
}

// Replaces each byte of `indices`, which must be below 16, with that entry of `table`.
KV_INLINE Bits look_up_bytes(const uint8_t (&table)[16], Bits indices) {
#if defined(KV_AVX512)
  return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read_as<__m128i>(table)), (__m512i)indices);
#elif defined(KV_AVX2)
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read_as<__m128i>(table)), (__m256i)indices);
#elif defined(__aarch64__)
  return (Bits)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
#else
  uint8_t bytes[sizeof indices];
  std::memcpy(bytes, &indices, sizeof bytes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return read_as<Bits>(bytes);
#endif
}

KV_INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }
