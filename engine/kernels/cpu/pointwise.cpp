// RMSNorm, and SiLU times up.
#include <cmath>

#include "simd.h"
#include "threads.h"

namespace {

template <class Body>
void each_row(Threads& threads, int64_t rows, int64_t width, Body body) {
  int64_t per_task = ceil_div(8192, width);  // Less is not worth waking a thread for.
  threads.run(ceil_div(rows, per_task), [&](int64_t task) {
    for (int64_t row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) body(row);
  });
}

}  // namespace

KV_EXPORT void kv_rms_norm(Threads* threads, const float* x, const float* weight, float* out,
                           int64_t rows, int64_t width, float eps) {
  each_row(*threads, rows, width, [=](int64_t row) {
    const float* in = x + row * width;
    Vec squares = {};
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec value = load_some(in + i, width - i);
      squares = multiply_add(value, value, squares);
    }
    float scale = 1.f / std::sqrt(sum_of(squares) / width + eps);
    for (int64_t i = 0; i < width; ++i) out[row * width + i] = in[i] * scale * weight[i];
  });
}

// A row of `gate_up` is `width` gates, then `width` ups.
KV_EXPORT void kv_silu_mul(Threads* threads, const float* gate_up, float* out, int64_t rows, int64_t width) {
  each_row(*threads, rows, width, [=](int64_t row) {
    const float* in = gate_up + 2 * row * width;
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec gate = load_some(in + i, width - i), up = load_some(in + width + i, width - i);
      Vec decay = power_of_two(max(gate, splat(-60.f)) * -kLog2E);
      store_some(out + row * width + i, gate / (1.f + decay) * up, width - i);
    }
  });
}
