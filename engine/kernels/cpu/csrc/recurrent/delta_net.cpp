// Gated DeltaNet's scan. `DeltaNetWeights` and `Recurrence.delta_net` in kernels/base.py have the rule.
//
// A token needs key @ state before it can update the state. So the pass that updates the state for
// one token also computes that product for the next token, and the state is read once for each token.
// The state's columns do not depend on each other, so a few at a time stay in the L1 cache for all tokens.
#include "../kernels.h"
#include "scan.h"

struct DeltaNetWeights {  // Mirrored in library.py.
  const float *taps, *step_bias, *rates, *norm_weight;
  RecurrentShape shape;
  int64_t has_interleaved_groups;
  float norm_eps;
};

namespace {

constexpr int kCols = kRegisters == 32 ? 4 : 2;  // The vectors of the state's columns in one pass.

float sum_of_squares(const float* x, int64_t count) {
  Vec squares = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    Vec value = load_some(x + i, count - i);
    squares = multiply_add(value, value, squares);
  }
  return sum_of(squares);
}

struct Token {  // One token's inputs and output, for one head.
  const float *query, *key, *value;
  float decay, strength;
  float* out;
};

// Scans `count` tokens, for Cols vectors of the state's columns from `d` on, of `lanes` floats each.
template <int Cols>
KV_INLINE void scan_columns(const RecurrentShape& shape, const Token* tokens, int64_t count, int64_t d, int64_t lanes,
                            float* state) {
  const int64_t size = shape.state_size, dim = shape.head_dim;
  Vec recalled[Cols] = {};  // key @ state, for the token that comes next.
  for (int64_t n = 0; n < size; ++n) {
    Vec key = splat(tokens[0].key[n]);
    KV_UNROLL for (int i = 0; i < Cols; ++i)
      recalled[i] = multiply_add(key, load_some(state + n * dim + d + i * kLanes, lanes), recalled[i]);
  }
  for (int64_t t = 0; t < count; ++t) {
    const Token token = tokens[t];
    const float* next_keys = tokens[std::min(t + 1, count - 1)].key;
    Vec changes[Cols], sums[Cols] = {}, decay = splat(token.decay);
    KV_UNROLL for (int i = 0; i < Cols; ++i) {
      changes[i] = (load_some(token.value + d + i * kLanes, lanes) - recalled[i] * decay) * token.strength;
      recalled[i] = Vec{};
    }
    for (int64_t n = 0; n < size; ++n) {
      Vec key = splat(token.key[n]), query = splat(token.query[n]), next_key = splat(next_keys[n]);
      KV_UNROLL for (int i = 0; i < Cols; ++i) {
        float* at = state + n * dim + d + i * kLanes;
        Vec updated = multiply_add(key, changes[i], load_some(at, lanes) * decay);
        store_some(at, updated, lanes);
        sums[i] = multiply_add(query, updated, sums[i]);
        recalled[i] = multiply_add(next_key, updated, recalled[i]);
      }
    }
    KV_UNROLL for (int i = 0; i < Cols; ++i) store_some(token.out + d + i * kLanes, sums[i], lanes);
  }
}

// One layer's activations in one step.
struct Scan {
  const DeltaNetWeights& weights;
  const float *projected, *controls;
  float *mixed, *out;  // `mixed` is the convolution's output: [rows][queries, keys, values].

  const RecurrentShape& shape = weights.shape;
  const int64_t width = shape.width(), channels = shape.channels(), key_width = shape.groups * shape.state_size;

  // Scales a row's keys to length 1, and its queries to 1 / sqrt(state_size).
  void normalize(int64_t row) const {
    const int64_t size = shape.state_size;
    for (int64_t at = 0; at < 2 * key_width; at += size) {
      float* x = mixed + row * channels + at;
      float factor = 1.f / std::sqrt((sum_of_squares(x, size) + 1e-6f) * (at < key_width ? size : 1));
      for (int64_t i = 0; i < size; ++i) x[i] *= factor;
    }
  }

  Token token(int64_t row, int64_t head) const {
    int64_t group = weights.has_interleaved_groups ? head % shape.groups : head / (shape.heads / shape.groups);
    const float *own = mixed + row * channels, *query = own + group * shape.state_size;
    const float* strength = controls + row * 2 * shape.heads + head;
    float step = softplus(strength[shape.heads] + weights.step_bias[head]);
    return {query, query + key_width, own + 2 * key_width + head * shape.head_dim, decay_of(step * weights.rates[head]),
            float(1 / (1 + std::exp(-double(*strength)))), out + row * width + head * shape.head_dim};
  }

  // Scans the rows from `first` up to `last`, which are one sequence's, for one head.
  void scan_head(int64_t head, int64_t first, int64_t last, float* state) const {
    static thread_local std::vector<Token> buffer;
    Token* tokens = scratch(buffer, last - first);
    for (int64_t row = first; row < last; ++row) tokens[row - first] = token(row, head);
    int64_t d = 0, dim = shape.head_dim;
    for (; d + kCols * kLanes <= dim; d += kCols * kLanes) scan_columns<kCols>(shape, tokens, last - first, d, kLanes, state);
    for (; d < dim; d += kLanes) scan_columns<1>(shape, tokens, last - first, d, dim - d, state);
    for (int64_t row = first; row < last; ++row) norm_and_gate(tokens[row - first].out, projected + row * (width + channels) + head * dim);
  }

  void norm_and_gate(float* x, const float* gates) const {
    const int64_t dim = shape.head_dim;
    float factor = 1.f / std::sqrt(sum_of_squares(x, dim) / dim + weights.norm_eps);
    for (int64_t i = 0; i < dim; i += kLanes) {
      Vec normed = load_some(x + i, dim - i) * factor * load_some(weights.norm_weight + i, dim - i);
      store_some(x + i, normed * silu(load_some(gates + i, dim - i)), dim - i);
    }
  }
};

}  // namespace

// `projected` is [rows][gates, channels], and `out` is [rows][heads][head_dim]. `controls` is [rows][b, a],
// the outputs of `in_proj_b` and `in_proj_a`: sigmoid(b) is the delta rule's beta, or "write strength", and
// a, the "time step", sets the decay.
KV_EXPORT void kv_delta_net(ThreadPool* threads, const RecurrentBatch* batch, int64_t layer, const DeltaNetWeights* weights,
                            const float* projected, const float* controls, float* out) {
  const RecurrentShape& shape = weights->shape;
  float* mixed = Convolution{*batch, layer, shape.channels(), shape.num_taps, weights->taps, nullptr,
                             projected + shape.width(), shape.width() + shape.channels()}.run(*threads);
  const Scan scan{*weights, projected, controls, mixed, out};
  threads->run(batch->query_starts[batch->sequences], [&](int64_t row) { scan.normalize(row); });
  threads->run(batch->sequences * shape.heads, [&](int64_t task) {
    int64_t sequence = task / shape.heads, head = task % shape.heads;
    float* state = batch->resume(sequence, layer, shape.head_offset(head), shape.head_items());
    scan.scan_head(head, batch->query_starts[sequence], batch->query_starts[sequence + 1], state);
  });
}
