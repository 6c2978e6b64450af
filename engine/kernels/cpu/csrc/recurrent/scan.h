// What Mamba-2 and Gated DeltaNet share: their states in the pool, and the convolution before the scan.
//
// The pool stores a state in float32, exactly as computed, and both scans go token by token. So a
// sequence gets the same bits however it is cut into chunks. A state is the convolution's
// [earlier token][channel], then the scan's [head][state][head_dim]. `RecurrenceInputs` in
// kernels/base.py and `RecurrentConfig` in common/model/config.py document the fields.
#pragma once

#include <cmath>

#include "../simd.h"
#include "../thread_pool.h"

struct RecurrentBatch {  // Mirrored in library.py.
  float* pool;
  const int32_t *query_starts, *sources, *targets;
  int64_t sequences, page_items, layer_items;

  // Copies `count` items of a sequence's state from its source page to its target page, or zeroes
  // them for a new sequence. Returns a pointer to the items in the target page.
  float* resume(int64_t sequence, int64_t layer, int64_t at, int64_t count) const {
    float *in_page_0 = pool + layer * layer_items + at, *target = in_page_0 + targets[sequence] * page_items;
    if (sources[sequence] < 0) {
      std::fill_n(target, count, 0.f);
    } else if (sources[sequence] != targets[sequence]) {
      std::copy_n(in_page_0 + sources[sequence] * page_items, count, target);
    }
    return target;
  }
};

struct RecurrentShape {  // Mirrored in library.py.
  int64_t heads, head_dim, groups, state_size, num_taps;

  int64_t width() const { return heads * head_dim; }
  int64_t channels() const { return width() + 2 * groups * state_size; }
  int64_t head_items() const { return state_size * head_dim; }
  int64_t head_offset(int64_t head) const { return (num_taps - 1) * channels() + head * head_items(); }
};

// `softplus` and `decay_of` compute in double and round to float, so that last-bit differences between
// implementations of exp and log almost never change the result.
inline float softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }
inline float decay_of(double log_decay) { return log_decay < -50 ? 0 : std::exp(log_decay); }  // Denormals are slow.

// The causal convolution of each channel, followed by SiLU.
struct Convolution {
  static constexpr int64_t kChannelsPerTask = 512;

  const RecurrentBatch& batch;
  int64_t layer, channels, num_taps;
  const float *taps, *bias;  // `bias` may be null.
  const float* inputs;       // The first channel of the first row.
  int64_t stride;            // From one row of `inputs` to the next.

  // Updates the convolution's states, and returns [rows][channels] in a buffer that the next call reuses.
  float* run(ThreadPool& threads) const {
    static thread_local std::vector<float> buffer;
    float* out = scratch(buffer, batch.query_starts[batch.sequences] * channels);
    int64_t parts = ceil_div(channels, kChannelsPerTask);
    threads.run(batch.sequences * parts, [&](int64_t task) {
      convolve(task / parts, task % parts * kChannelsPerTask, out);
    });
    return out;
  }

  // Convolves one task's channels of one sequence, starting at the channel `from`.
  void convolve(int64_t sequence, int64_t from, float* out) const {
    int64_t count = std::min(kChannelsPerTask, channels - from), kept = num_taps - 1;
    int64_t first = batch.query_starts[sequence], rows = batch.query_starts[sequence + 1] - first;
    // The inputs of each token: first the earlier tokens in the state, and then the step's rows.
    static thread_local std::vector<const float*> buffer;
    const float** history = scratch(buffer, kept + rows);
    for (int64_t t = 0; t < kept; ++t) history[t] = batch.resume(sequence, layer, t * channels + from, count);
    for (int64_t row = 0; row < rows; ++row) history[kept + row] = inputs + (first + row) * stride + from;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < count; i += kLanes) {
        Vec sum = bias ? load_some(bias + from + i, count - i) : Vec{};
        for (int64_t tap = 0; tap <= kept; ++tap) {
          Vec weight = load_some(taps + tap * channels + from + i, count - i);
          sum = multiply_add(weight, load_some(history[row + tap] + i, count - i), sum);
        }
        store_some(out + (first + row) * channels + from + i, silu(sum), count - i);
      }
    }
    for (int64_t t = 0; t < kept; ++t) std::copy_n(history[rows + t], count, const_cast<float*>(history[t]));
  }
};
