// out = x * weights^T + bias + residual, on weights that were packed once.
//
// The weights lie in panels of kPanel output columns, as [panel][step][column]. A step is one input, or
// with bf16 a pair of inputs. A tile of up to kRows rows by one panel stays in registers from the
// first step to the last, so the same code serves one row and a thousand.
#include "simd.h"
#include "thread_pool.h"

struct PackedWeights {  // Mirrored in library.py.
  const void* panels;
  const float* bias;  // May be null.
  int64_t dtype, inputs, outputs;
};

namespace {

constexpr int kRows = kRegisters == 32 ? 8 : 6, kCols = kRegisters == 32 ? 3 : 2;
constexpr int kPanel = kCols * kLanes;
constexpr int64_t kStepsAhead = 32;         // How far to prefetch when all rows fit in one tile.
constexpr int64_t kBlockBytes = 192 << 10;  // The size of a block of x's rows, which stays in L2 for all panels.

// How many floats of x one step reads, once `prepare_row` has copied x into the form that `step` takes.
template <class W>
constexpr int kStepFloats = 1;

template <int Rows, class W>
KV_INLINE void step(Vec (&sums)[Rows][kCols], const float* x, int64_t stride, const W* weights) {
  Vec right[kCols];
  KV_UNROLL for (int c = 0; c < kCols; ++c) right[c] = load(weights + c * kLanes);
  add_products(sums, x, stride, right);
}

template <class W>
void prepare_row(const W*, const float* x, int64_t inputs, float* to, int64_t stride) {
  std::fill(std::copy_n(x, inputs, to), to + stride, 0.f);
}

#if defined(KV_BF16_DOT)
// The CPU multiplies bf16 pairs itself, so x is rounded to pairs too.
void prepare_row(const Bf16Pair*, const float* x, int64_t inputs, float* to, int64_t) {
  for (int64_t i = 0; i < inputs; i += kLanes) {
    Shorts rounded = to_bf16(load_some(x + i, inputs - i));
    std::memcpy(to + i / 2, &rounded, sizeof rounded);
  }
}

template <int Rows>
KV_INLINE void step(Vec (&sums)[Rows][kCols], const float* x, int64_t stride, const Bf16Pair* weights) {
  Bits right[kCols];
  KV_UNROLL for (int c = 0; c < kCols; ++c) right[c] = read_as<Bits>(weights + c * kLanes);
  KV_UNROLL for (int r = 0; r < Rows; ++r) {
    Bits left = Bits{} + read_as<uint32_t>(x + r * stride);
    KV_UNROLL for (int c = 0; c < kCols; ++c) sums[r][c] = dot_pairs(left, right[c], sums[r][c]);
  }
}
#else
template <>
constexpr int kStepFloats<Bf16Pair> = 2;

// A bf16 is the upper half of a float, so a shift or a mask widens it.
template <int Rows>
KV_INLINE void step(Vec (&sums)[Rows][kCols], const float* x, int64_t stride, const Bf16Pair* weights) {
  Vec right[kCols];
  KV_UNROLL for (int c = 0; c < kCols; ++c) right[c] = (Vec)(read_as<Bits>(weights + c * kLanes) << 16);
  add_products(sums, x, stride, right);
  asm("" : "+r"(weights));  // Forces a second load: keeping the pairs would push sums out of the registers.
  KV_UNROLL for (int c = 0; c < kCols; ++c) right[c] = (Vec)(read_as<Bits>(weights + c * kLanes) & 0xffff0000);
  add_products(sums, x + 1, stride, right);
}
#endif

// Computes one tile of sums, and meanwhile prefetches weights from `ahead`, at `pace` bytes a step.
template <int Rows, class W>
__attribute__((noinline)) void tile(const float* x, int64_t stride, const W* panel, int64_t steps,
                                    const char* ahead, int64_t pace, Vec (*out)[kCols]) {
  Vec sums[Rows][kCols] = {};
  for (int64_t s = 0; s < steps; ++s, x += kStepFloats<W>, panel += kPanel, ahead += pace) {
    KV_UNROLL for (size_t line = 0; line < kPanel * sizeof(W); line += 64) prefetch(ahead + line);
    step(sums, x, stride, panel);
  }
  KV_UNROLL for (int r = 0; r < Rows; ++r)
    KV_UNROLL for (int c = 0; c < kCols; ++c) out[r][c] = sums[r][c];
}

// Adds the bias and the residual to a tile's sums, and writes the columns that exist to `out`.
void store_tile(const Vec (*sums)[kCols], int64_t row, int64_t rows, int64_t column,
                const PackedWeights& weights, const float* residual, float* out) {
  for (int r = 0; r < rows; ++r) {
    for (int c = 0; c < kCols; ++c) {
      int64_t first = column + c * kLanes, count = weights.outputs - first;
      if (count <= 0) break;
      int64_t at = (row + r) * weights.outputs + first;
      Vec value = sums[r][c];
      if (weights.bias) value += load_some(weights.bias + first, count);
      if (residual) value += load_some(residual + at, count);
      store_some(out + at, value, count);
    }
  }
}

template <class W>
void multiply(ThreadPool& threads, const PackedWeights& weights, const float* x, int64_t rows,
              const float* residual, float* out) {
  const W* panels = static_cast<const W*>(weights.panels);
  int64_t steps = ceil_div(weights.inputs, std::is_same_v<W, Bf16Pair> ? 2 : 1);
  // A prepared row takes an odd number of cache lines, so that a tile's rows do not compete for one set of the L1.
  int64_t stride = (ceil_div(steps * kStepFloats<W>, 16) | 1) * 16;

  static thread_local std::vector<float> buffer;
  float* prepared = scratch(buffer, rows * stride);
  threads.run(ceil_div(rows, 32), [&](int64_t task) {
    for (int64_t row = task * 32; row < std::min(rows, task * 32 + 32); ++row)
      prepare_row(panels, x + row * weights.inputs, weights.inputs, prepared + row * stride, stride);
  });

  int64_t blocks = ceil_div(rows, std::max<int64_t>(kBlockBytes / (stride * sizeof(float)), 32));
  int64_t block_rows = round_up(ceil_div(rows, blocks), kRows);
  int64_t num_panels = ceil_div(weights.outputs, kPanel);
  int64_t groups = threads.size() == 1 ? 1 : std::min(num_panels, 4 * threads.size());
  threads.run(ceil_div(rows, block_rows) * groups, [&](int64_t task) {
    int64_t first = task / groups * block_rows, last = std::min(rows, first + block_rows), group = task % groups;
    // Each tile prefetches its share of the next panel, which keeps the memory bus busy throughout.
    int64_t pace = ceil_div(kPanel * sizeof(W), ceil_div(last - first, kRows));
    for (int64_t p = num_panels * group / groups; p < num_panels * (group + 1) / groups; ++p) {
      const W* panel = panels + p * steps * kPanel;
      auto* ahead = reinterpret_cast<const char*>(panel + (last - first > kRows ? steps : kStepsAhead) * kPanel);
      for (int64_t row = first; row < last; row += kRows, ahead += pace * steps) {
        Vec sums[kRows][kCols];
        with_constant<kRows>(last - row, [&](auto count) {
          tile<count()>(prepared + row * stride, stride, panel, steps, ahead, pace, sums);
        });
        store_tile(sums, row, std::min<int64_t>(last - row, kRows), p * kPanel, weights, residual, out);
      }
    }
  });
}

}  // namespace

KV_EXPORT int64_t kv_panel_columns() { return kPanel; }

// `residual` may be null.
KV_EXPORT void kv_linear(ThreadPool* threads, const PackedWeights* weights, const float* x, int64_t rows,
                         const float* residual, float* out) {
  if (rows == 0) return;
  if (weights->dtype == kFloat32) multiply<float>(*threads, *weights, x, rows, residual, out);
  if (weights->dtype == kFloat16) multiply<Half>(*threads, *weights, x, rows, residual, out);
  if (weights->dtype == kBfloat16) multiply<Bf16Pair>(*threads, *weights, x, rows, residual, out);
}
