// Mamba-2's scan. `MambaWeights` and `Recurrence.mamba` in kernels/base.py document the fields.
#include "scan.h"

struct MambaWeights {  // Mirrored in library.py.
  const float *taps, *tap_bias, *step_bias, *rates, *skips;
  RecurrentShape shape;
  float min_step, max_step;

  int64_t projected_width() const { return shape.width() + shape.channels() + shape.heads; }
};

namespace {

struct Token {  // One token's inputs and output, for one head.
  const float *x, *b, *c, *gate;
  float step, decay, skip;
  float* out;
};

// state = state * decay + outer(b, x * step), and out = (c @ state + x * skip) * silu(gate), for
// Cols vectors of the head from `d`, of `lanes` floats each.
template <int Cols>
KV_INLINE void advance(const RecurrentShape& shape, const Token& token, int64_t d, int64_t lanes, float* state) {
  Vec inputs[Cols], sums[Cols], decay = splat(token.decay);
  KV_UNROLL for (int i = 0; i < Cols; ++i) {
    Vec x = load_some(token.x + d + i * kLanes, lanes);
    inputs[i] = x * token.step;
    sums[i] = x * token.skip;
  }
  for (int64_t n = 0, size = shape.state_size, dim = shape.head_dim; n < size; ++n) {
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

// Scans the rows from `first` up to `last`, which are one sequence's, for one head.
void scan_head(const MambaWeights& weights, int64_t head, int64_t first, int64_t last, const float* projected,
               const float* mixed, float* state, float* out) {
  const RecurrentShape& shape = weights.shape;
  int64_t dim = shape.head_dim, size = shape.state_size, width = shape.width(), channels = shape.channels();
  int64_t group = head / (shape.heads / shape.groups);
  for (int64_t row = first; row < last; ++row) {
    const float *own = projected + row * weights.projected_width(), *x = mixed + row * channels;
    float step = softplus(own[width + channels + head] + weights.step_bias[head]);
    step = std::clamp(step, weights.min_step, weights.max_step);
    const float *b = x + width + group * size, *c = b + shape.groups * size;
    Token token{x + head * dim, b, c, own + head * dim, step, decay_of(step * weights.rates[head]),
                weights.skips[head], out + row * width + head * dim};
    int64_t d = 0;
    for (; d + 4 * kLanes <= dim; d += 4 * kLanes) advance<4>(shape, token, d, kLanes, state);
    for (; d + 2 * kLanes <= dim; d += 2 * kLanes) advance<2>(shape, token, d, kLanes, state);
    for (; d < dim; d += kLanes) advance<1>(shape, token, d, dim - d, state);
  }
}

}  // namespace

// `projected` is [rows][gates, channels, time steps], and `out` is [rows][heads][head_dim].
KV_EXPORT void kv_mamba(ThreadPool* threads, const RecurrentBatch* batch, int64_t layer, const MambaWeights* weights,
                        const float* projected, float* out) {
  const RecurrentShape& shape = weights->shape;
  const float* mixed = Convolution{*batch, layer, shape.channels(), shape.num_taps, weights->taps, weights->tap_bias,
                                   projected + shape.width(), weights->projected_width()}.run(*threads);
  threads->run(batch->sequences * shape.heads, [&](int64_t task) {
    int64_t sequence = task / shape.heads, head = task % shape.heads;
    float* state = batch->resume(sequence, layer, shape.head_offset(head), shape.head_items());
    scan_head(*weights, head, batch->query_starts[sequence], batch->query_starts[sequence + 1], projected, mixed, state, out);
  });
}
