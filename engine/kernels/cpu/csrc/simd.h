// Vectors of floats, as wide as the build's instruction set allows. All intrinsics are in this file
// and in quantized/byte_dot.h.
//
// Every kernel sums each output in one fixed order, whatever else is in the batch, and the build
// forbids the compiler to fuse or reorder arithmetic. That is what keeps logits bit-identical.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(KV_AVX512) || defined(KV_AVX2)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define KV_EXPORT extern "C" __attribute__((visibility("default")))
#define KV_INLINE inline __attribute__((always_inline))
#define KV_INLINE_LAMBDA __attribute__((always_inline))
#define KV_UNROLL _Pragma("GCC unroll 16")

// The floats in one vector, and the vector registers that the CPU has.
#if defined(KV_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(KV_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

enum class Half : uint16_t {};
enum class Bf16Pair : uint32_t {};  // Two adjacent bfloat16s; the first is in the low bits.
enum Dtype { kFloat32, kFloat16, kBfloat16, kInt8 };  // In the order of DTYPES in library.py.

template <class To, class From>
KV_INLINE To read_as(const From* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

KV_INLINE Vec splat(float x) { return x - Vec{}; }
KV_INLINE Vec load(const float* from) { return read_as<Vec>(from); }
KV_INLINE void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }
KV_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
KV_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

#if defined(KV_AVX512)
KV_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return _mm512_fmadd_ps(a, b, sum); }
KV_INLINE Vec load(const Half* from) { return _mm512_cvtph_ps(read_as<__m256i>(from)); }
KV_INLINE Vec load(const int8_t* from) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read_as<__m128i>(from))); }
#elif defined(KV_AVX2)
KV_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return _mm256_fmadd_ps(a, b, sum); }
KV_INLINE Vec load(const Half* from) { return _mm256_cvtph_ps(read_as<__m128i>(from)); }
KV_INLINE Vec load(const int8_t* from) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read_as<int64_t>(from)))); }
#elif defined(__aarch64__)
KV_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return vfmaq_f32(sum, a, b); }
KV_INLINE Vec load(const Half* from) { return vcvt_f32_f16(read_as<float16x4_t>(from)); }
KV_INLINE Vec load(const int8_t* from) { return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read_as<uint32_t>(from)))))); }
#else
KV_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return a * b + sum; }
// Shifts a half's bits into a float's, then corrects the exponent's bias. Infinity becomes NaN.
KV_INLINE Vec load(const Half* from) {
  Bits half = __builtin_convertvector(read_as<Shorts>(from), Bits);
  Bits not_finite = (Bits)((half & 0x7c00) == 0x7c00);
  return (Vec)((half & 0x7fff) << 13 | (half & 0x8000) << 16 | not_finite) * 0x1p112f;
}
KV_INLINE Vec load(const int8_t* from) { return Vec{float(from[0]), float(from[1]), float(from[2]), float(from[3])}; }
#endif

#if defined(KV_BF16_DOT)
// sum += a.first * b.first + a.second * b.second, in each lane.
KV_INLINE Vec dot_pairs(Bits a, Bits b, Vec sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#endif

// Loads only the first `count` floats, and fills the other lanes with zeros.
KV_INLINE Vec load_some(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  Vec x = {};
  std::memcpy(&x, from, count * sizeof(float));
  return x;
}

KV_INLINE void store_some(float* to, Vec x, int64_t count) {
  if (count >= kLanes) return store(to, x);
  std::memcpy(to, &x, count * sizeof(float));
}

// Combines the lanes of `x` into one number with `op`, pairwise and always in the same order.
template <class Op>
KV_INLINE float reduce(Vec x, Op op) {
  float lanes[kLanes];
  store(lanes, x);
  KV_UNROLL for (int width = kLanes / 2; width > 0; width /= 2)
    KV_UNROLL for (int i = 0; i < width; ++i) lanes[i] = op(lanes[i], lanes[i + width]);
  return lanes[0];
}
KV_INLINE float sum_of(Vec x) { return reduce(x, [](float a, float b) { return a + b; }); }
KV_INLINE float max_of(Vec x) { return reduce(x, [](float a, float b) { return a > b ? a : b; }); }

// 2^x for x <= 126, with a relative error of 2e-7. The result is exactly 1 at 0. Below -80 it is
// exactly 0, so that masked scores vanish and no slow denormal numbers arise.
KV_INLINE Vec power_of_two(Vec x) {
  constexpr float kRound = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  Vec whole = x + kRound, fraction = x - (whole - kRound), series = splat(1.5403530e-4f);
  KV_UNROLL for (float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.f})
    series = multiply_add(series, fraction, splat(term));
  return x < -80.f ? Vec{} : series * (Vec)(((Bits)whole + 127) << 23);
}
constexpr float kLog2E = 1.44269504f;

// x * sigmoid(y)
KV_INLINE Vec times_sigmoid(Vec x, Vec y) { return x / (1.f + power_of_two(max(splat(-60.f), y) * -kLog2E)); }
KV_INLINE Vec silu(Vec x) { return times_sigmoid(x, x); }
// GELU's tanh approximation. (1 + tanh(u)) / 2 is the sigmoid of 2u, and the first constant is 2 sqrt(2 / pi).
KV_INLINE Vec gelu(Vec x) { return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x)); }

// `to_bf16` and `to_half` round to the nearest, ties to even. `to_half` needs numbers that fit a Half.
KV_INLINE Shorts to_bf16(Vec x) {
  Bits bits = (Bits)x;
  return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Shorts);
}
KV_INLINE Shorts to_half(Vec x) {
  Vec size = (Vec)((Bits)x & 0x7fffffff);
  Bits normal = ((Bits)size - (112 << 23) + 0xfff + ((Bits)size >> 13 & 1)) >> 13;
  Bits tiny = (Bits)(size + 0.5f) - (Bits)splat(0.5f);
  Bits half = (size < 0x1p-14f ? tiny : normal) | ((Bits)x >> 16 & 0x8000);
  return __builtin_convertvector(half, Shorts);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Calls `body` with min(count, Max) as a compile-time constant, so that a tile fits in registers.
template <int Max, class Body>
KV_INLINE void with_constant(int64_t count, Body body) {
  if (count >= Max) return body(std::integral_constant<int, Max>{});
  if constexpr (Max > 1) with_constant<Max - 1>(count, body);
}

// Forces `x` to be computed here. Otherwise GCC delays a sum until its next use, and meanwhile runs
// out of registers.
KV_INLINE Vec in_register_now(Vec x) {
#if defined(KV_AVX2) || (defined(KV_AVX512) && defined(__AVX512F__))
  asm volatile("" : "+v"(x));
#elif defined(__aarch64__) && !defined(KV_AVX512)
  asm volatile("" : "+w"(x));
#endif
  return x;
}

// sums[r][c] += a[r * stride] * b[c]: one step of a matrix product.
template <int Rows, int Cols>
KV_INLINE void add_products(Vec (&sums)[Rows][Cols], const float* a, int64_t stride, const Vec (&b)[Cols]) {
  KV_UNROLL for (int r = 0; r < Rows; ++r) {
    Vec left = splat(a[r * stride]);
    KV_UNROLL for (int c = 0; c < Cols; ++c) sums[r][c] = in_register_now(multiply_add(left, b[c], sums[r][c]));
  }
}

// Asks for a cache line to be brought as far as L2. Any address is safe.
KV_INLINE void prefetch(const void* at) { __builtin_prefetch(at, 0, 2); }
