// Causal attention that reads K and V straight from their pages.
//
// A task takes some tokens of one sequence and one KV head. A "query" is one of those tokens with one
// of the KV head's query heads, and all of a task's queries share one pass over the KV. The softmax
// runs online, over "spans" of kSpan keys.
//
// Spans start at multiples of kSpan, and a masked key adds exactly 0, so a query's result does not
// depend on the other queries, the chunking or the page size.
//
// An int8 pool's codes are multiplied as floats. A key's scale then multiplies the key's score, and
// a value's scale multiplies the value's weight.
#include <cmath>

#include "pages.h"
#include "simd.h"
#include "thread_pool.h"

namespace {

constexpr int kRows = 6, kCols = kRegisters == 32 ? 4 : 2;  // A tile of sums, in registers.
constexpr int kSpan = 128, kSpanVectors = kSpan / kLanes;
constexpr int kQueriesPerTask = 96;
constexpr int kQueriesToWiden = 48;  // With this many queries, converting a span to floats first pays off.

// Pointers to the scales of one span of a quantized pool. Each points to those of kLanes tokens.
struct Scales {
  const float *keys[kSpanVectors], *values[kSpanVectors];
};

// Pointers to the keys and values of one span.
template <class T>
struct Span {
  const T* keys[kSpanVectors];  // Each points to dimension 0 of kLanes adjacent tokens.
  int64_t key_stride;           // The distance from one dimension of a key to the next.
  const T* values[kSpan];
  Scales scales;
};

// A query's running softmax: the sum of its weights, lane by lane, relative to its top score.
struct Softmax {
  Vec total;
  float top;
};

// Turns scores into weights, and rescales what was summed under a lower top score.
// Of the `count` keys, those from `first` up to `last` are visible.
KV_INLINE void weigh(float* scores, int64_t count, int64_t first, int64_t last, Softmax& softmax,
                     float* sums, int64_t width) {
  int64_t padded = round_up(count, kLanes);
  if (first >= last) return (void)std::fill_n(scores, padded, 0.f);
  std::fill(scores, scores + first, -INFINITY);
  std::fill(scores + last, scores + padded, -INFINITY);
  Vec tops = splat(softmax.top);
  for (int64_t i = 0; i < padded; i += kLanes) tops = max(tops, load(scores + i));
  float top = max_of(tops);
  Vec total = softmax.total;
  if (top > softmax.top) {
    Vec shrink = power_of_two(splat(softmax.top - top));
    total *= shrink;
    for (int64_t d = 0; d < width; d += kLanes) store(sums + d, load(sums + d) * shrink);
  }
  for (int64_t i = 0; i < padded; i += kLanes) {
    Vec weight = power_of_two(load(scores + i) - top);
    store(scores + i, weight);
    total += weight;
  }
  softmax = {total, top};
}

KV_INLINE void scale_scores(float* scores, int64_t count, const Scales& scales) {
  for (int64_t i = 0; i < count; i += kLanes) store(scores + i, load(scores + i) * load(scales.keys[i / kLanes]));
}

// A masked token's weight stays 0, even if its slot was never written and its scale is NaN.
KV_INLINE void scale_weights(float* weights, int64_t count, const Scales& scales) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Vec weight = load(weights + i);
    store(weights + i, weight * (weight == 0.f ? weight : load(scales.values[i / kLanes])));
  }
}

// scores = queries * K, for a tile of keys. Prefetches the same part of the next span.
template <int Rows, class S, class T>
void score_tile(const float* queries, int64_t width, int64_t dim, const Span<S>& span,
                const Span<T>& next, int64_t vector, float* scores) {
  Vec sums[Rows][kCols] = {}, keys[kCols];
  for (int64_t d = 0, at = 0; d < dim; ++d, at += span.key_stride) {
    KV_UNROLL for (int c = 0; c < kCols; ++c) {
      keys[c] = load(span.keys[vector + c] + at);
      if (std::is_same_v<S, T> && c * kLanes % 16 == 0) prefetch(next.keys[vector + c] + at);
    }
    add_products(sums, queries + d, width, keys);
  }
  KV_UNROLL for (int r = 0; r < Rows; ++r)
    KV_UNROLL for (int c = 0; c < kCols; ++c) store(scores + r * kSpan + (vector + c) * kLanes, sums[r][c]);
}

// out += weights * V, for a tile of dimensions from `d`.
template <int Rows, int Cols, class S, class T>
void value_tile(const float* weights, int64_t count, const Span<S>& span, const Span<T>& next,
                int64_t d, float* out, int64_t width) {
  Vec sums[Rows][Cols], values[Cols];
  KV_UNROLL for (int r = 0; r < Rows; ++r)
    KV_UNROLL for (int c = 0; c < Cols; ++c) sums[r][c] = load(out + r * width + d + c * kLanes);
  for (int64_t t = 0; t < count; ++t) {
    KV_UNROLL for (int c = 0; c < Cols; ++c) {
      values[c] = load(span.values[t] + d + c * kLanes);
      if (std::is_same_v<S, T> && c * kLanes * sizeof(T) % 64 == 0) prefetch(next.values[t] + d + c * kLanes);
    }
    add_products(sums, weights + t, kSpan, values);
  }
  KV_UNROLL for (int r = 0; r < Rows; ++r)
    KV_UNROLL for (int c = 0; c < Cols; ++c) store(out + r * width + d + c * kLanes, sums[r][c]);
}

// Attention for `rows` tokens of one sequence and one KV head. T is the pool's item type.
template <class T>
struct Task {
  const PagedBatch& batch;
  int64_t layer, window, sequence, kv_head, first_row, rows;

  const int64_t group = batch.heads / batch.kv_heads, count = rows * group;
  const int64_t dim = batch.head_dim, width = round_up(dim, kLanes);
  const int64_t first_position = batch.position(sequence, first_row), end = first_position + rows;

  int64_t position(int64_t query) const { return first_position + query / group; }
  int64_t row(int64_t query) const { return first_row + query / group; }
  int64_t head(int64_t query) const { return kv_head * group + query % group; }
  int64_t oldest_visible(int64_t query) const {
    return window ? std::max<int64_t>(position(query) + 1 - window, 0) : 0;
  }

  // Finds the KV of the span at `start`. Pointers past the sequence's end repeat the span's first
  // pointer, so that all of them are safe to read.
  Span<T> locate(int64_t start, std::vector<T>& buffer) const {
    Span<T> span;
    int64_t size = batch.page_size, tokens = std::min<int64_t>(end - start, kSpan);
    // If a page or a head is not a whole number of vectors, the span is copied into a padded buffer.
    int64_t copy_items = 2 * kSpan * (width + (kHasScales<T> ? sizeof(float) : 0));
    T* copy = size % kLanes || dim % kLanes ? scratch(buffer, copy_items) : nullptr;
    span.key_stride = copy ? kSpan : size;
    for (int64_t t = 0; t < tokens;) {
      T* block = batch.block<T>(sequence, (start + t) / size, kv_head, layer);
      for (int64_t slot = (start + t) % size; slot < size && t < tokens; ++slot, ++t) {
        const T *key = block + slot, *value = block + (size + slot) * dim;
        if (copy) {
          for (int64_t d = 0; d < dim; ++d) copy[d * kSpan + t] = key[d * size];
          key = copy + t;
          value = std::copy_n(value, dim, copy + (kSpan + t) * width) - dim;
        }
        if (t % kLanes == 0) span.keys[t / kLanes] = key;
        span.values[t] = value;
        if constexpr (kHasScales<T>) {
          const float* scale = batch.scales(block) + slot;
          if (copy) {
            float* copied = reinterpret_cast<float*>(copy + 2 * kSpan * width) + t;
            copied[0] = scale[0], copied[kSpan] = scale[size];
            scale = copied;
          }
          if (t % kLanes == 0) {
            prefetch(span.scales.keys[t / kLanes] = scale);
            prefetch(span.scales.values[t / kLanes] = scale + span.key_stride);
          }
        }
      }
    }
    // Before the window a page may hold anything, and a weight of 0 would not hide a NaN.
    int64_t unseen = std::max<int64_t>(oldest_visible(0) - start, 0);
    std::fill_n(span.values, unseen, span.values[unseen]);
    std::fill(span.keys + ceil_div(tokens, kLanes), span.keys + kSpanVectors, span.keys[0]);
    std::fill(span.values + tokens, span.values + kSpan, span.values[0]);
    return span;
  }

  // Copies a float16 or int8 span as floats. A conversion costs as much as two multiply-adds, so it
  // is worth doing only once when many queries read the span.
  Span<float> to_floats(const Span<T>& span, const Span<T>& next) const {
    static thread_local std::vector<float> buffer;
    float* to = scratch(buffer, kSpan * (dim + width));
    Span<float> wide;
    wide.key_stride = kLanes;
    if constexpr (kHasScales<T>) wide.scales = span.scales;
    for (int64_t vector = 0; vector < kSpanVectors; ++vector) {
      wide.keys[vector] = to;
      for (int64_t d = 0; d < dim; ++d, to += kLanes) {
        store(to, load(span.keys[vector] + d * span.key_stride));
        prefetch(next.keys[vector] + d * span.key_stride);
      }
    }
    for (int64_t t = 0; t < kSpan; ++t) {
      wide.values[t] = to;
      for (int64_t d = 0; d < width; d += kLanes, to += kLanes) {
        store(to, load(span.values[t] + d));
        prefetch(next.values[t] + d);
      }
    }
    return wide;
  }

  // Adds the span at `start` to the softmax and the sums of Rows queries, from query `first` on.
  template <int Rows, class S>
  void add_span(int64_t first, int64_t start, const Span<S>& span, const Span<T>& next,
                const float* queries, Softmax* softmax, float* sums) const {
    int64_t keys = std::min<int64_t>(position(first + Rows - 1) + 1 - start, kSpan);
    if (keys <= 0) return;
    alignas(64) float scores[Rows * kSpan];
    for (int64_t vector = 0; vector * kLanes < keys; vector += kCols)
      score_tile<Rows>(queries + first * width, width, dim, span, next, vector, scores);
    for (int64_t q = first; q < first + Rows; ++q) {
      float* own = scores + (q - first) * kSpan;
      if constexpr (kHasScales<T>) scale_scores(own, keys, span.scales);
      weigh(own, keys, std::max<int64_t>(oldest_visible(q) - start, 0),
            std::min(position(q) + 1 - start, keys), softmax[q], sums + q * width, width);
      if constexpr (kHasScales<T>) scale_weights(own, keys, span.scales);
    }
    int64_t d = 0;
    for (; d + kCols * kLanes <= width; d += kCols * kLanes)
      value_tile<Rows, kCols>(scores, keys, span, next, d, sums + first * width, width);
    for (; d < width; d += kLanes) value_tile<Rows, 1>(scores, keys, span, next, d, sums + first * width, width);
  }

  void run(const float* sinks, const float* qkv, float* out) const {
    static thread_local std::vector<float> buffer;
    static thread_local std::vector<Softmax> softmax;
    static thread_local std::vector<T> copies[2];
    float *queries = scratch(buffer, 2 * count * width), *sums = queries + count * width;
    std::fill_n(sums, count * width, 0.f);
    softmax.assign(count, {Vec{}, -INFINITY});
    float scale = kLog2E / std::sqrt(float(dim)) / (kHasScales<T> ? batch.hadamard_size() : 1);
    for (int64_t q = 0; q < count; ++q) {
      batch.rotate(row(q), qkv + row(q) * batch.qkv_width() + head(q) * dim, scale, queries + q * width);
      if constexpr (kHasScales<T>) batch.hadamard(queries + q * width);
      if (sinks) softmax[q] = {Vec{1.f}, sinks[head(q)] * kLog2E};  // A first key, whose value is zero.
    }

    int64_t start = oldest_visible(0) / kSpan * kSpan;
    Span<T> spans[2] = {locate(start, copies[0])};
    for (int now = 0; start < end; start += kSpan, now ^= 1) {
      int next = start + kSpan < end ? now ^ 1 : now;
      if (next != now) spans[next] = locate(start + kSpan, copies[next]);
      int64_t q = 0;
      if (!std::is_same_v<T, float> && count >= kQueriesToWiden) {
        Span<float> wide = to_floats(spans[now], spans[next]);
        for (; q + kRows <= count; q += kRows)
          add_span<kRows>(q, start, wide, spans[next], queries, softmax.data(), sums);
      }
      for (; q < count; q += kRows)
        with_constant<kRows>(count - q, [&](auto rows) {
          add_span<rows()>(q, start, spans[now], spans[next], queries, softmax.data(), sums);
        });
    }

    for (int64_t q = 0; q < count; ++q) {
      float inverse = 1.f / sum_of(softmax[q].total), *to = out + (row(q) * batch.heads + head(q)) * dim;
      for (int64_t d = 0; d < dim; ++d) to[d] = sums[q * width + d] * inverse;
    }
  }
};

template <class T>
void attend(ThreadPool& threads, const PagedBatch& batch, int64_t layer, int64_t window, const float* sinks,
            const float* qkv, float* out) {
  int64_t rows_per_task = ceil_div(kQueriesPerTask, batch.heads / batch.kv_heads);
  std::vector<Task<T>> tasks;
  for (int64_t sequence = 0; sequence < batch.sequences; ++sequence) {
    int64_t first = batch.query_starts[sequence], last = batch.query_starts[sequence + 1];
    for (int64_t head = 0; head < batch.kv_heads; ++head)
      for (int64_t row = first; row < last; row += rows_per_task)
        tasks.push_back({batch, layer, window, sequence, head, row, std::min(rows_per_task, last - row)});
  }
  threads.run(tasks.size(), [&](int64_t i) { tasks[i].run(sinks, qkv, out); });
}

}  // namespace

// A query sees its last `window` tokens, or all if `window` is 0. `sinks` is [heads], or null.
// `out` is [rows][heads][head_dim].
KV_EXPORT void kv_attend(ThreadPool* threads, const PagedBatch* batch, int64_t layer, int64_t window,
                         const float* sinks, const float* qkv, float* out) {
  if (batch->dtype == kFloat32) attend<float>(*threads, *batch, layer, window, sinks, qkv, out);
  if (batch->dtype == kFloat16) attend<Half>(*threads, *batch, layer, window, sinks, qkv, out);
  if (batch->dtype == kInt8) attend<int8_t>(*threads, *batch, layer, window, sinks, qkv, out);
}
