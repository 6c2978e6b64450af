// RMSNorm, and SiLU or GELU times up.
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

// A row of `gate_up` is `width` gates, then `width` ups.
template <class Activation>
void gated(Threads& threads, const float* gate_up, float* out, int64_t rows, int64_t width, Activation activation) {
  each_row(threads, rows, width, [=](int64_t row) {
    const float* in = gate_up + 2 * row * width;
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec gate = load_some(in + i, width - i), up = load_some(in + width + i, width - i);
      store_some(out + row * width + i, activation(gate) * up, width - i);
    }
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

KV_EXPORT void kv_silu_mul(Threads* threads, const float* gate_up, float* out, int64_t rows, int64_t width) {
  gated(*threads, gate_up, out, rows, width, [](Vec x) { return silu(x); });
}

// (1 + tanh(u)) / 2 is the sigmoid of 2u, and the first constant is 2 sqrt(2 / pi).
KV_EXPORT void kv_gelu_mul(Threads* threads, const float* gate_up, float* out, int64_t rows, int64_t width) {
  gated(*threads, gate_up, out, rows, width,
        [](Vec x) { return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x)); });
}
