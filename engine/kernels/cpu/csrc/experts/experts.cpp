// A layer's routed experts: choose each row's experts, group the rows by expert, multiply, and sum.
//
// A "pair" is one row with one of its chosen experts. A matrix product gives a row the same bits
// whichever other rows chose the expert, and a row's results are summed from its best expert to its
// worst. So a row's output does not depend on its batch or on the number of threads.
#include "../kernels.h"
#include "routing.h"

// One matrix of one expert, in the format of either linear.cpp or quantized/product.cpp.
struct ExpertMatrix {  // Mirrored in library.py.
  const void* weights;
  // A tensor-parallel shard of a quantized matrix may have more `inputs` than the rank computes. The
  // rank's inputs then start at `first_input`, and the others must be zero.
  int64_t is_quantized, inputs, first_input;

  void multiply(ThreadPool& threads, const float* x, int64_t rows, float* out) const {
    if (is_quantized) kv_quantized_linear(&threads, static_cast<const QuantizedWeights*>(weights), x, rows, nullptr, out);
    else kv_linear(&threads, static_cast<const PackedWeights*>(weights), x, rows, nullptr, out);
  }
};

struct Experts {  // Mirrored in library.py.
  enum Activation { kSilu, kGelu, kClampedSwiglu };

  const Routing* routing;
  const ExpertMatrix *gate_ups, *downs;  // Of this rank's experts, which are `num_own` from `first_own` on.
  int64_t first_own, num_own, hidden_size, width, activation;
  float swiglu_alpha, swiglu_limit;

  KV_INLINE Vec activate(Vec gate, Vec up) const {
    if (activation == kSilu) return silu(gate) * up;
    if (activation == kGelu) return gelu(gate) * up;
    // With their arguments in this order, `min` and `max` keep a NaN.
    gate = min(splat(swiglu_limit), gate);
    return times_sigmoid(gate, gate * swiglu_alpha) * (min(splat(swiglu_limit), max(splat(-swiglu_limit), up)) + 1.f);
  }

  // Passes the `count` given rows of `x` through this rank's expert number `own`. `out` is [count][hidden_size].
  void run_expert(ThreadPool& threads, int64_t own, const float* x, const int64_t* rows, int64_t count, float* out) const {
    static thread_local std::vector<float> buffers[2];
    const ExpertMatrix& down = downs[own];
    float *gate_up = scratch(buffers[0], count * 2 * width), *activated = scratch(buffers[1], count * down.inputs);
    for (int64_t i = 0; i < count; ++i) std::copy_n(x + rows[i] * hidden_size, hidden_size, out + i * hidden_size);
    gate_ups[own].multiply(threads, out, count, gate_up);
    if (down.inputs != width) std::fill_n(activated, count * down.inputs, 0.f);
    for (int64_t row = 0; row < count; ++row) {
      const float* in = gate_up + row * 2 * width;
      for (int64_t i = 0; i < width; i += kLanes) {
        Vec value = activate(load_some(in + i, width - i), load_some(in + width + i, width - i));
        store_some(activated + row * down.inputs + down.first_input + i, value, width - i);
      }
    }
    down.multiply(threads, activated, count, out);
  }
};

namespace {

constexpr int64_t kRowsPerTask = 8;

template <class Body>
void each_row(ThreadPool& threads, int64_t rows, Body body) {
  threads.run(ceil_div(rows, kRowsPerTask), [&](int64_t task) {
    for (int64_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) body(row);
  });
}

// The pairs whose experts this rank holds, sorted by expert. A "place" is a position in that order.
struct Groups {
  std::vector<int64_t> starts;  // For each of the rank's experts, its first place. Then the number of places.
  std::vector<int64_t> rows;    // For each place.
  std::vector<int64_t> places;  // For each pair, or -1 if another rank holds the pair's expert.
  std::vector<int64_t> used;    // The rank's experts that have any pair, with the largest group first.

  Groups(const Experts& experts, const std::vector<Choice>& pairs) : starts(experts.num_own + 1), places(pairs.size(), -1) {
    auto is_own = [&](int64_t own) { return 0 <= own && own < experts.num_own; };
    for (const Choice& pair : pairs)
      if (int64_t own = pair.expert - experts.first_own; is_own(own)) ++starts[own + 1];
    for (int64_t own = 0; own < experts.num_own; ++own) {
      if (starts[own + 1]) used.push_back(own);
      starts[own + 1] += starts[own];
    }
    std::sort(used.begin(), used.end(), [&](int64_t a, int64_t b) { return size(a) > size(b); });
    std::vector<int64_t> next = starts;
    rows.resize(starts.back());
    for (size_t pair = 0; pair < pairs.size(); ++pair)
      if (int64_t own = pairs[pair].expert - experts.first_own; is_own(own))
        rows[places[pair] = next[own]++] = pair / experts.routing->per_token;
  }

  int64_t size(int64_t own) const { return starts[own + 1] - starts[own]; }
};

}  // namespace

// out = the weighted sum of each row's experts + residual. `logits` is [rows][experts]. `residual` may be null.
KV_EXPORT void kv_experts(ThreadPool* threads, const Experts* experts, const float* x, const float* logits, int64_t rows,
                          const float* residual, float* out) {
  const Routing& routing = *experts->routing;
  const int64_t per_token = routing.per_token, hidden = experts->hidden_size;
  std::vector<Choice> pairs(rows * per_token);
  each_row(*threads, rows, [&](int64_t row) { routing.route(logits + row * routing.count, &pairs[row * per_token]); });

  const Groups groups(*experts, pairs);
  static thread_local std::vector<float> buffer;
  float* results = scratch(buffer, groups.rows.size() * hidden);
  auto run_expert = [&](ThreadPool& pool, int64_t own) {
    int64_t start = groups.starts[own];
    experts->run_expert(pool, own, x, &groups.rows[start], groups.size(own), results + start * hidden);
  };
  // If the busiest expert has at most half of one thread's share of the rows, each thread runs whole
  // experts, and needs no barrier between products. Otherwise each expert in turn runs on all threads.
  if (!groups.used.empty() && 2 * groups.size(groups.used[0]) * threads->size() <= int64_t(groups.rows.size())) {
    threads->run(groups.used.size(), [&](int64_t task) {
      ThreadPool this_thread(1);
      run_expert(this_thread, groups.used[task]);
    });
  } else {
    for (int64_t own : groups.used) run_expert(*threads, own);
  }

  each_row(*threads, rows, [&](int64_t row) {
    for (int64_t i = 0; i < hidden; i += kLanes) {
      Vec sum = residual ? load_some(residual + row * hidden + i, hidden - i) : Vec{};
      for (int64_t pair = row * per_token; pair < (row + 1) * per_token; ++pair)
        if (int64_t place = groups.places[pair]; place >= 0)
          sum = multiply_add(splat(pairs[pair].weight), load_some(results + place * hidden + i, hidden - i), sum);
      store_some(out + row * hidden + i, sum, hidden - i);
    }
  });
}
