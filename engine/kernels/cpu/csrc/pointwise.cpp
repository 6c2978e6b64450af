// Kernels that work on each row alone: RMSNorm, gated activations, and a choice of columns.
#include <cmath>

#include "simd.h"
#include "thread_pool.h"

namespace {

template <class Body>
void each_row(ThreadPool& threads, int64_t rows, int64_t width, Body body) {
  int64_t per_task = ceil_div(8192, width);  // A smaller task is not worth waking a thread for.
  threads.run(ceil_div(rows, per_task), [&](int64_t task) {
    for (int64_t row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) body(row);
  });
}

// A row of `gate_up` has the `width` outputs of the gate projection, then those of the up projection.
template <class Activation>
void gated(ThreadPool& threads, const float* gate_up, float* out, int64_t rows, int64_t width, Activation activation) {
  each_row(threads, rows, width, [=](int64_t row) {
    const float* in = gate_up + 2 * row * width;
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec gate = load_some(in + i, width - i), up = load_some(in + width + i, width - i);
      store_some(out + row * width + i, activation(gate) * up, width - i);
    }
  });
}

// `out` may be `in`.
void rms_norm(const float* in, const float* weight, float* out, int64_t width, float eps) {
  Vec squares = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec value = load_some(in + i, width - i);
    squares = multiply_add(value, value, squares);
  }
  float scale = 1.f / std::sqrt(sum_of(squares) / width + eps);
  for (int64_t i = 0; i < width; ++i) out[i] = in[i] * scale * weight[i];
}

}  // namespace

KV_EXPORT void kv_rms_norm(ThreadPool* threads, const float* x, const float* weight, float* out,
                           int64_t rows, int64_t width, float eps) {
  each_row(*threads, rows, width, [=](int64_t row) { rms_norm(x + row * width, weight, out + row * width, width, eps); });
}

// Normalizes the first `heads` heads of each row in place. `weight` is [heads][dim].
KV_EXPORT void kv_norm_heads(ThreadPool* threads, float* qkv, const float* weight, int64_t rows, int64_t width,
                             int64_t heads, int64_t dim, float eps) {
  each_row(*threads, rows, width, [=](int64_t row) {
    for (int64_t at = 0; at < heads * dim; at += dim)
      rms_norm(qkv + row * width + at, weight + at, qkv + row * width + at, dim, eps);
  });
}

KV_EXPORT void kv_silu_mul(ThreadPool* threads, const float* gate_up, float* out, int64_t rows, int64_t width) {
  gated(*threads, gate_up, out, rows, width, [](Vec x) { return silu(x); });
}

KV_EXPORT void kv_gelu_mul(ThreadPool* threads, const float* gate_up, float* out, int64_t rows, int64_t width) {
  gated(*threads, gate_up, out, rows, width, [](Vec x) { return gelu(x); });
}

// out = x * sigmoid(gates). A row has `num_gates` gates, which is 1 or `width`.
KV_EXPORT void kv_sigmoid_mul(ThreadPool* threads, const float* x, const float* gates, float* out, int64_t rows,
                              int64_t width, int64_t num_gates) {
  each_row(*threads, rows, width, [=](int64_t row) {
    for (int64_t i = 0, at = row * width; i < width; i += kLanes, at += kLanes) {
      Vec gate = num_gates == 1 ? splat(gates[row]) : load_some(gates + at, width - i);
      store_some(out + at, times_sigmoid(load_some(x + at, width - i), gate), width - i);
    }
  });
}

// out = x[:, columns], where x is [rows][width] and there are `count` columns.
KV_EXPORT void kv_take_columns(ThreadPool* threads, const float* x, const int64_t* columns, float* out, int64_t rows,
                               int64_t width, int64_t count) {
  each_row(*threads, rows, count, [=](int64_t row) {
    for (int64_t i = 0; i < count; ++i) out[row * count + i] = x[row * width + columns[i]];
  });
}
