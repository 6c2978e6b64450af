// DeepSeek's sparse attention: the indexer's scores, and attention to the chosen tokens.
// `SparseKernels` in kernels/base.py documents the arguments.
//
// All heads read the same key, so each lane of a vector holds one head, and a key's items are broadcast.
#include <cmath>

#include "simd.h"
#include "thread_pool.h"

namespace {

constexpr int kRows = 6, kCols = kRegisters == 32 ? 4 : 2;  // A tile of sums, in registers.
constexpr int64_t kSpan = 96;                               // Keys that are converted to floats at a time.

// out[r][lane] += the sum over i of a[r * row_stride + i * step] * b[i][lane], in the order of i.
void add_product(const float* a, int64_t row_stride, int64_t step, int64_t rows, int64_t depth,
                 const float* b, int64_t lanes, float* out) {
  for (int64_t lane = 0; lane < lanes; lane += kCols * kLanes)
    for (int64_t row = 0; row < rows; row += kRows)
      with_constant<kCols>((lanes - lane) / kLanes, [&](auto cols) {
        with_constant<kRows>(rows - row, [&](auto tall) {
          constexpr int Rows = decltype(tall)::value, Cols = decltype(cols)::value;
          Vec sums[Rows][Cols], right[Cols];
          float* to = out + row * lanes + lane;
          KV_UNROLL for (int r = 0; r < Rows; ++r)
            KV_UNROLL for (int c = 0; c < Cols; ++c) sums[r][c] = load(to + r * lanes + c * kLanes);
          for (int64_t i = 0; i < depth; ++i) {
            KV_UNROLL for (int c = 0; c < Cols; ++c) right[c] = load(b + i * lanes + lane + c * kLanes);
            add_products(sums, a + row * row_stride + i * step, row_stride, right);
          }
          KV_UNROLL for (int r = 0; r < Rows; ++r)
            KV_UNROLL for (int c = 0; c < Cols; ++c) store(to + r * lanes + c * kLanes, sums[r][c]);
        });
      });
}

// The working memory for one row: its queries, and up to kSpan keys as floats.
struct Row {
  const void* memory;
  int64_t dtype, heads, dim;

  const int64_t lanes = round_up(heads, kLanes), stride = round_up(dim, kLanes);
  float *queries = nullptr, *keys = nullptr;  // [dim][lanes] and [kSpan][stride]

  // Copies the `given` queries in, transposed and scaled. Returns `extra` zeroed floats for the caller.
  float* start(const float* given, float scale, int64_t extra) {
    static thread_local std::vector<float> buffer;
    keys = scratch(buffer, kSpan * stride + dim * lanes + extra), queries = keys + kSpan * stride;
    std::fill_n(queries, dim * lanes + extra, 0.f);
    for (int64_t h = 0; h < heads; ++h)
      for (int64_t d = 0; d < dim; ++d) queries[d * lanes + h] = given[h * dim + d] * scale;
    return queries + dim * lanes;
  }

  // Copies the keys at `offsets` in the pool into `keys`, as floats.
  void load_keys(const int64_t* offsets, int64_t count) const {
    for (int64_t t = 0; t < count; ++t) {
      if (dtype == kFloat32) {
        std::copy_n(static_cast<const float*>(memory) + offsets[t], dim, keys + t * stride);
        continue;
      }
      const Half* from = static_cast<const Half*>(memory) + offsets[t];
      int64_t d = 0;
      for (; d + kLanes <= dim; d += kLanes) store(keys + t * stride + d, load(from + d));
      if (d == dim) continue;
      Half last[kLanes] = {};
      std::copy(from + d, from + dim, last);
      store(keys + t * stride + d, load(last));
    }
  }

  // Adds query . key to `scores`, which is [count][lanes], for at most kSpan keys.
  void score(const int64_t* offsets, int64_t count, float* scores) const {
    load_keys(offsets, count);
    add_product(keys, stride, 1, count, dim, queries, lanes, scores);
  }
};

}  // namespace

KV_EXPORT void kv_score_tokens(ThreadPool* threads, const float* queries, const float* weights, const void* memory,
                               const int64_t* keys, const int64_t* owners, const int64_t* lengths, float* out,
                               int64_t dtype, int64_t rows, int64_t heads, int64_t dim, int64_t width) {
  constexpr int64_t kKeysPerTask = 32 * kSpan;
  int64_t parts = ceil_div(width, kKeysPerTask);
  threads->run(rows * parts, [&](int64_t task) {
    int64_t index = task / parts, start = task % parts * kKeysPerTask;
    int64_t stop = std::min(start + kKeysPerTask, lengths[index]);
    if (start >= stop) return;
    Row row{memory, dtype, heads, dim};
    float *own = row.start(queries + index * heads * dim, 1.f, (kSpan + 1) * row.lanes), *scores = own + row.lanes;
    std::copy_n(weights + index * heads, heads, own);
    for (; start < stop; start += kSpan) {
      int64_t count = std::min(kSpan, stop - start);
      std::fill_n(scores, count * row.lanes, 0.f);
      row.score(keys + owners[index] * width + start, count, scores);
      for (int64_t t = 0; t < count; ++t) {
        Vec sum = {};
        // With its arguments in this order, `max` keeps a NaN.
        for (int64_t lane = 0; lane < row.lanes; lane += kLanes)
          sum = multiply_add(max(Vec{}, load(scores + t * row.lanes + lane)), load(own + lane), sum);
        out[index * width + start + t] = sum_of(sum);
      }
    }
  });
}

KV_EXPORT void kv_attend_tokens(ThreadPool* threads, const float* queries, const void* memory, const int64_t* keys,
                                float* out, int64_t dtype, int64_t rows, int64_t heads, int64_t dim,
                                int64_t max_keys, int64_t width) {
  constexpr int64_t kHeadsPerTask = kCols * kLanes;
  int64_t parts = ceil_div(heads, kHeadsPerTask);
  threads->run(rows * parts, [&](int64_t task) {
    int64_t index = task / parts, head = task % parts * kHeadsPerTask, first = index * heads + head;
    const int64_t* offsets = keys + index * max_keys;
    int64_t count = std::find(offsets, offsets + max_keys, -1) - offsets;
    Row row{memory, dtype, std::min(kHeadsPerTask, heads - head), dim};
    int64_t lanes = row.lanes;
    float* scores = row.start(queries + first * dim, kLog2E, (count + width + 1) * lanes);
    float *sums = scores + count * lanes, *totals = sums + width * lanes;
    for (int64_t t = 0; t < count; t += kSpan) row.score(offsets + t, std::min(kSpan, count - t), scores + t * lanes);
    for (int64_t lane = 0; lane < lanes; lane += kLanes) {
      Vec top = splat(-INFINITY), total = {};
      for (float* at = scores + lane; at < sums; at += lanes) top = max(top, load(at));
      for (float* at = scores + lane; at < sums; at += lanes) {
        store(at, power_of_two(load(at) - top));
        total += load(at);
      }
      store(totals + lane, total);
    }
    for (int64_t t = 0; t < count; t += kSpan) {
      row.load_keys(offsets + t, std::min(kSpan, count - t));
      add_product(row.keys, 1, row.stride, width, std::min(kSpan, count - t), scores + t * lanes, lanes, sums);
    }
    for (int64_t h = 0; h < row.heads; ++h)
      for (int64_t d = 0; d < width; ++d) out[(first + h) * width + d] = sums[d * lanes + h] / totals[h];
  });
}
