// Mamba-2's convolution and scan, token by token.
//
// The pool stores a state in float32, exactly as computed, so a sequence gets the same bits however
// it is cut into chunks. A state is the convolution's [earlier token][channel], then the scan's
// [head][state][head_dim]. `RecurrenceInputs` and `MambaWeights` in kernels/base.py document the fields.
#include <cmath>

#include "simd.h"
#include "thread_pool.h"

struct MambaScan {  // Mirrored in library.py.
  float* states;  // This layer's state in page 0.
  const int32_t *query_starts, *sources, *targets;
  const float *taps, *tap_bias, *step_bias, *rates, *skips, *step_limits;
  int64_t sequences, page_items, heads, head_dim, groups, state_size, num_taps;

  int64_t width() const { return heads * head_dim; }
  int64_t channels() const { return width() + 2 * groups * state_size; }
  int64_t projected_width() const { return width() + channels() + heads; }

  // Copies `count` items of a sequence's state from its source page to its target page, or zeroes
  // them for a new sequence. Returns a pointer to the items in the target page.
  float* resume(int64_t sequence, int64_t at, int64_t count) const {
    float* target = states + targets[sequence] * page_items + at;
    if (sources[sequence] < 0) {
      std::fill_n(target, count, 0.f);
    } else if (sources[sequence] != targets[sequence]) {
      std::copy_n(states + sources[sequence] * page_items + at, count, target);
    }
    return target;
  }
};

namespace {

constexpr int64_t kChannelsPerTask = 512;

// mixed = silu(convolution), for some channels of one sequence.
void convolve(const MambaScan& scan, int64_t sequence, int64_t from, const float* projected, float* mixed) {
  int64_t channels = scan.channels(), count = std::min(kChannelsPerTask, channels - from);
  int64_t first = scan.query_starts[sequence], rows = scan.query_starts[sequence + 1] - first;
  int64_t kept = scan.num_taps - 1;
  static thread_local std::vector<float*> conv_state;
  conv_state.clear();
  for (int64_t t = 0; t < kept; ++t) conv_state.push_back(scan.resume(sequence, t * channels + from, count));
  // The inputs of token t, counting first the earlier tokens in the state and then the step's rows.
  auto history = [&](int64_t t) -> const float* {
    return t < kept ? conv_state[t] : projected + (first + t - kept) * scan.projected_width() + scan.width() + from;
  };
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < count; i += kLanes) {
      Vec sum = load_some(scan.tap_bias + from + i, count - i);
      for (int64_t tap = 0; tap <= kept; ++tap) {
        Vec weight = load_some(scan.taps + tap * channels + from + i, count - i);
        sum = multiply_add(weight, load_some(history(row + tap) + i, count - i), sum);
      }
      store_some(mixed + (first + row) * channels + from + i, silu(sum), count - i);
    }
  }
  for (int64_t t = 0; t < kept; ++t) std::copy_n(history(rows + t), count, conv_state[t]);
}

struct Token {  // One token's inputs and output, for one head.
  const float *x, *b, *c, *gate;
  float step, decay, skip;
  float* out;
};

// state = state * decay + outer(b, x * step), and out = (c @ state + x * skip) * silu(gate), for
// Cols vectors of the head from `d`, of `lanes` floats each.
template <int Cols>
KV_INLINE void advance(const MambaScan& scan, const Token& token, int64_t d, int64_t lanes, float* state) {
  Vec inputs[Cols], sums[Cols], decay = splat(token.decay);
  KV_UNROLL for (int i = 0; i < Cols; ++i) {
    Vec x = load_some(token.x + d + i * kLanes, lanes);
    inputs[i] = x * token.step;
    sums[i] = x * token.skip;
  }
  for (int64_t n = 0, size = scan.state_size, dim = scan.head_dim; n < size; ++n) {
    Vec b = splat(token.b[n]), c = splat(token.c[n]);
    KV_UNROLL for (int i = 0; i < Cols; ++i) {
      float* at = state + n * dim + d + i * kLanes;
      Vec next = multiply_add(load_some(at, lanes), decay, b * inputs[i]);
      store_some(at, next, lanes);
      sums[i] = multiply_add(c, next, sums[i]);
    }
  }
  KV_UNROLL for (int i = 0; i < Cols; ++i) {
    int64_t at = d + i * kLanes;
    store_some(token.out + at, sums[i] * silu(load_some(token.gate + at, lanes)), lanes);
  }
}

void scan_head(const MambaScan& scan, int64_t sequence, int64_t head, const float* projected, const float* mixed,
               float* out) {
  int64_t dim = scan.head_dim, size = scan.state_size, width = scan.width(), channels = scan.channels();
  int64_t group = head / (scan.heads / scan.groups);
  float* state = scan.resume(sequence, (scan.num_taps - 1) * channels + head * size * dim, size * dim);
  for (int64_t row = scan.query_starts[sequence]; row < scan.query_starts[sequence + 1]; ++row) {
    const float *own = projected + row * scan.projected_width(), *x = mixed + row * channels;
    // In double, so that the last bit of a maths library is rounded away.
    double raw = own[width + channels + head] + scan.step_bias[head];
    float softplus = std::max(raw, 0.0) + std::log1p(std::exp(-std::abs(raw)));
    float step = std::clamp(softplus, scan.step_limits[0], scan.step_limits[1]);
    double log_decay = step * scan.rates[head];
    float decay = log_decay < -50 ? 0 : std::exp(log_decay);  // Denormals would be slow.
    const float *b = x + width + group * size, *c = b + scan.groups * size;
    Token token{x + head * dim, b, c, own + head * dim, step, decay, scan.skips[head], out + row * width + head * dim};
    int64_t d = 0;
    for (; d + 4 * kLanes <= dim; d += 4 * kLanes) advance<4>(scan, token, d, kLanes, state);
    for (; d + 2 * kLanes <= dim; d += 2 * kLanes) advance<2>(scan, token, d, kLanes, state);
    for (; d < dim; d += kLanes) advance<1>(scan, token, d, dim - d, state);
  }
}

}  // namespace

// `projected` is [rows][gates, channels, time steps], `mixed` is room for [rows][channels], and
// `out` is [rows][heads][head_dim].
KV_EXPORT void kv_scan(ThreadPool* threads, const MambaScan* scan, const float* projected, float* mixed, float* out) {
  int64_t parts = ceil_div(scan->channels(), kChannelsPerTask);
  threads->run(scan->sequences * parts, [=](int64_t task) {
    convolve(*scan, task / parts, task % parts * kChannelsPerTask, projected, mixed);
  });
  threads->run(scan->sequences * scan->heads, [=](int64_t task) {
    scan_head(*scan, task / scan->heads, task % scan->heads, projected, mixed, out);
  });
}
