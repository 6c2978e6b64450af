// out = x * weights^T + bias + residual, on quantized weights, with integer dot products.
//
// Each row of x is first quantized to 8 bits (activations.h). For each run of 32 inputs, the codes of
// x and of the weights give an exact integer sum. The sum is scaled and added to a float32 total, one
// run after another, so an output has the same bits whatever the batch or the number of threads.
//
// A *tile* is up to kRows rows by kCols strips of the weights (block.h).
#include "../thread_pool.h"
#include "matrix.h"

struct QuantizedWeights {  // Mirrored in library.py.
  // The outputs of the matrices lie side by side. The matrices have the same inputs, but may differ in format.
  const PackedMatrix* matrices;
  const float* bias;  // May be null.
  int64_t num_matrices, outputs;
};

namespace {

#ifndef ROWS
#define ROWS (kRegisters == 32 ? 8 : 4)
#define COLS (kRegisters == 32 ? 3 : 2)
#endif
#ifndef AHEAD
#define AHEAD 2048
#endif
#ifndef TASKS
#define TASKS 4
#endif
constexpr int kRows = ROWS, kCols = COLS;
constexpr int64_t kBytesAhead = AHEAD;  // How far to prefetch when all rows fit in one tile.

// Sums the products of `Words` words of weight codes, from `codes(column, word)`, and of x's codes, from
// word `first` on. `ZeroPoint` is subtracted from each weight code.
template <int Words, int ZeroPoint, int Rows, class Codes>
KV_INLINE void integer_sums(PartialSums (&sums)[Rows][kCols], const ActivationRun* x, int first, Codes codes) {
  KV_UNROLL for (int r = 0; r < Rows; ++r) {
    uint32_t code_sum = Words == kRun / 4 ? x[r].code_sum : x[r].half_code_sums[first / Words];
    PartialSums start = (PartialSums)(Bits{} + code_sum) * PartialSum(ZeroPoint);
    KV_UNROLL for (int c = 0; c < kCols; ++c) sums[r][c] = start;
  }
  KV_UNROLL for (int word = first; word < first + Words; ++word) {
    Bits weights[kCols];
    KV_UNROLL for (int c = 0; c < kCols; ++c) weights[c] = codes(c, word);
    KV_UNROLL for (int r = 0; r < Rows; ++r) {
      Bits left = Bits{} + x[r].codes[word];
      KV_UNROLL for (int c = 0; c < kCols; ++c)
        sums[r][c] = (PartialSums)in_register_now((Vec)add_byte_products(sums[r][c], weights[c], left));
    }
  }
}

// Adds one run's products to `totals`. `x` has that run of each row.
template <int Rows, class Format>
KV_INLINE void add_run(Vec (*totals)[kCols], const ActivationRun* x, const Format (&weights)[kCols], int run) {
  constexpr int kWords = kRun / 4 / Format::kScalesPerRun;
  KV_UNROLL for (int part = 0; part < Format::kScalesPerRun; ++part) {
    PartialSums sums[Rows][kCols], high_sums[Rows][kCols];
    auto codes = [&](int c, int word) KV_INLINE_LAMBDA { return weights[c].codes(run, word); };
    // 8-bit codes would overflow 16-bit sums, so their high and low four bits are summed apart.
    constexpr bool kSplit = Format::kBits == 8 && !kWideSums;
    if constexpr (kSplit) {
      integer_sums<kWords, Format::kZeroPoint / 16>(high_sums, x, 0, [&](int c, int word) KV_INLINE_LAMBDA { return byte_bits<4>(codes(c, word), 4); });
      asm volatile("" ::: "memory");
      integer_sums<kWords, 0>(sums, x, 0, [&](int c, int word) KV_INLINE_LAMBDA { return byte_bits<4>(codes(c, word), 0); });
    } else if constexpr (Format::kBits == 8 && kSignedCodes) {
      integer_sums<kWords, 0>(sums, x, 0, [&](int c, int word) KV_INLINE_LAMBDA { return codes(c, word) ^ 0x80808080; });
    } else {
      integer_sums<kWords, Format::kZeroPoint>(sums, x, part * kWords, codes);
    }
    KV_UNROLL for (int c = 0; c < kCols; ++c) {
      Vec scale = weights[c].scale(run * Format::kScalesPerRun + part), offset;
      if constexpr (Format::kHasOffsets) offset = weights[c].offset(run);
      KV_UNROLL for (int r = 0; r < Rows; ++r) {
        Ints sum = widen(sums[r][c]);
        if constexpr (kSplit) sum += 16 * widen(high_sums[r][c]);
        Vec total = multiply_add(to_floats(sum), scale * x[r].scale, totals[r][c]);
        if constexpr (Format::kHasOffsets) total = multiply_add(offset, splat(x[r].sum), total);
        totals[r][c] = in_register_now(total);
      }
    }
  }
}

// Computes one tile. Meanwhile prefetches each strip from `ahead` bytes past its start, at `pace` bytes a run.
template <int Rows, class Format>
__attribute__((noinline)) void tile(const PackedMatrix& matrix, const char* const (&strips)[kCols], const ActivationRun* x,
                                    int64_t ahead, int64_t pace, Vec (*out)[kCols]) {
  Vec totals[Rows][kCols] = {};
  Format weights[kCols];
  const int runs = Format::kRuns ? Format::kRuns : matrix.block_runs;
  for (int64_t at = 0, end = matrix.strip_bytes(); at < end; at += matrix.block_bytes * kLanes) {
    KV_UNROLL for (int c = 0; c < kCols; ++c) weights[c].read({strips[c] + at});
    _Pragma("GCC unroll 1") for (int run = 0; run < runs; ++run, x += Rows, ahead += pace) {
      for (int64_t line = 0; line < pace; line += 64)
        KV_UNROLL for (int c = 0; c < kCols; ++c) prefetch(strips[c] + ahead + line);
      add_run<Rows>(totals, x, weights, run);
    }
  }
  KV_UNROLL for (int r = 0; r < Rows; ++r)
    KV_UNROLL for (int c = 0; c < kCols; ++c) out[r][c] = totals[r][c];
}

// One product's activations and results.
struct Product {
  const QuantizedWeights& weights;
  const ActivationRun* x;  // [tile of rows][run][row of the tile]
  int64_t rows;
  const float* residual;
  float* out;

  // Computes the `part`-th of `parts` of the outputs of `matrix`, whose first is output `first_output`.
  //
  // The strips are divided into kCols sections, and a tile takes one strip from each. So the weights
  // are read as kCols long sequential streams, which memory serves faster than a single one.
  template <class Format>
  void multiply(const PackedMatrix& matrix, int64_t first_output, int64_t part, int64_t parts) const {
    const int64_t section = ceil_div(matrix.num_strips(), kCols), runs = matrix.runs();
    // Each tile of rows prefetches its share of the next strips, which keeps the memory bus busy throughout.
    const int64_t pace = ceil_div(matrix.strip_bytes(), runs * ceil_div(rows, kRows));
    for (int64_t first = section * part / parts; first < section * (part + 1) / parts; ++first) {
      const char* strips[kCols];
      for (int c = 0; c < kCols; ++c) strips[c] = matrix.strip(std::min(first + c * section, matrix.num_strips() - 1));
      int64_t ahead = rows > kRows ? matrix.strip_bytes() : kBytesAhead;
      for (int64_t row = 0; row < rows; row += kRows, ahead += pace * runs) {
        Vec totals[kRows][kCols];
        with_constant<kRows>(rows - row, [&](auto count) {
          tile<count(), Format>(matrix, strips, x + row * runs, ahead, pace, totals);
        });
        for (int c = 0; c < kCols; ++c) {
          int64_t column = (first + c * section) * kLanes;
          for (int r = 0; r < std::min<int64_t>(rows - row, kRows) && column < matrix.outputs; ++r)
            store_sums(totals[r][c], matrix.outputs - column, first_output + column, row + r);
        }
      }
    }
  }

  void store_sums(Vec sums, int64_t count, int64_t column, int64_t row) const {
    int64_t at = row * weights.outputs + column;
    if (weights.bias) sums += load_some(weights.bias + column, count);
    if (residual) sums += load_some(residual + at, count);
    store_some(out + at, sums, count);
  }
};

const ActivationRun* quantize_rows(ThreadPool& threads, const float* x, int64_t rows, int64_t runs) {
  static thread_local std::vector<ActivationRun> buffer;
  ActivationRun* quantized = scratch(buffer, rows * runs);
  threads.run(ceil_div(rows, kRows), [&](int64_t task) {
    int64_t first = task * kRows, count = std::min<int64_t>(rows - first, kRows);
    for (int64_t r = 0; r < count; ++r)
      for (int64_t run = 0; run < runs; ++run)
        quantize_run(x + ((first + r) * runs + run) * kRun, quantized[first * runs + run * count + r]);
  });
  return quantized;
}

}  // namespace

// `residual` may be null.
KV_EXPORT void kv_quantized_linear(ThreadPool* threads, const QuantizedWeights* weights, const float* x, int64_t rows,
                                   const float* residual, float* out) {
  if (rows == 0) return;
  Product product{*weights, quantize_rows(*threads, x, rows, weights->matrices[0].runs()), rows, residual, out};
  int64_t parts = threads->size() == 1 ? 1 : TASKS * threads->size();
  threads->run(weights->num_matrices * parts, [&](int64_t task) {
    const PackedMatrix* matrix = weights->matrices;
    int64_t first_output = 0;
    for (int64_t i = 0; i < task / parts; ++i) first_output += matrix++->outputs;
    matrix->with_format([&](auto format) {
      product.multiply<decltype(format)>(*matrix, first_output, task % parts, parts);
    });
  });
}
