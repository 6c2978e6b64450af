// The loops with which limits.py measures one thread's peak arithmetic rate and read bandwidth.
// They use the same instructions as the CPU kernels.
#include "quantized/byte_dot.h"
#include "simd.h"

namespace {

constexpr int kChains = 12;  // Enough to hide an instruction's latency.
constexpr int kStreams = 4;  // A core fetches more lines at once from several places than from one.
volatile float sink, unknown = 0;

// Runs `step` in independent chains, and returns the number of floating-point operations done.
template <class Step>
double repeat(int64_t times, int products, Step step) {
  Vec sums[kChains], x = splat(unknown);
  KV_UNROLL for (Vec& sum : sums) sum = splat(unknown);
  for (int64_t i = 0; i < times; ++i)
    KV_UNROLL for (Vec& sum : sums) sum = in_register_now(step(x, sum));
  KV_UNROLL for (Vec sum : sums) sink = sum_of(sum);
  return 2.0 * products * kLanes * kChains * times;
}

}  // namespace

KV_EXPORT double multiply_floats(int64_t times) {
  return repeat(times, 1, [](Vec x, Vec sum) { return multiply_add(x, sum, sum); });
}

KV_EXPORT double multiply_weights(int64_t times) {
#if defined(KV_BF16_DOT)
  return repeat(times, 2, [](Vec x, Vec sum) { return dot_pairs((Bits)x, (Bits)x, sum); });
#else
  return multiply_floats(times);
#endif
}

KV_EXPORT double multiply_bytes(int64_t times) {
  return repeat(times, 4, [](Vec x, Vec sum) { return (Vec)add_byte_products((PartialSums)sum, (Bits)x, (Bits)sum); });
}

// Returns the number of bytes read. Prefetches `ahead` floats ahead, unless `ahead` is 0.
KV_EXPORT double read_floats(const float* from, int64_t count, int64_t times, int64_t ahead) {
  Bits seen[kStreams] = {};
  int64_t each = count / kStreams / 16 * 16;
  for (int64_t time = 0; time < times; ++time) {
    asm volatile("" ::: "memory");
    for (int64_t i = 0; i < each; i += 16) {
      KV_UNROLL for (int s = 0; s < kStreams; ++s) {
        const float* line = from + s * each + i;
        if (ahead) prefetch(line + ahead);
        KV_UNROLL for (int at = 0; at < 16; at += kLanes) seen[s] |= read_as<Bits>(line + at);
      }
    }
  }
  KV_UNROLL for (Bits bits : seen) sink = sum_of((Vec)bits);
  return 4.0 * each * kStreams * times;
}
