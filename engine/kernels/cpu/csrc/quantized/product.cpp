// out = x * weights^T + bias + residual, on quantized weights, with integer dot products.
//
// Each row of x is first quantized to 8 bits (activations.h). For each run of 32 inputs, the codes of
// x and of the weights give an exact integer sum. The sum is scaled and added to a float32 total, one
// run after another, so an output has the same bits whatever the batch or the number of threads.
// block.h defines strips, and tile.h has the inner loop.
#include "../thread_pool.h"
#include "matrix.h"
#include "tile.h"
#include "unpacked.h"

struct QuantizedWeights {  // Mirrored in library.py.
  // The outputs of the matrices lie side by side. The matrices have the same inputs, but may differ in format.
  const PackedMatrix* matrices;
  const float* bias;  // May be null.
  int64_t num_matrices, outputs;
};

namespace {

constexpr int64_t kBytesAhead = 3072;  // How far past a block to prefetch when all rows fit in one tile.
constexpr int64_t kRowsToUnpack = 32;  // With this many rows, unpacking the weights only once pays off.
constexpr int64_t kTasksPerThread = 4;

thread_local std::vector<char> unpacked_buffer;

// Unpacks `packed` into `unpacked_buffer`.
template <class Format>
Strips unpack(const Strips& packed) {
  using Run = typename Unpacked<Format>::Run;
  const int64_t runs = packed.blocks * packed.block_runs;
  Run* out = reinterpret_cast<Run*>(scratch(unpacked_buffer, kStrips * runs * sizeof(Run)));
  Strips unpacked{{}, runs, 1, sizeof(Run)};
  for (int s = 0; s < kStrips; ++s) {
    unpacked.starts[s] = reinterpret_cast<const char*>(out);
    for (int64_t block = 0; block < packed.blocks; ++block, out += packed.block_runs)
      Unpacked<Format>::unpack({packed.starts[s] + block * packed.block_stride}, packed.block_runs, out);
  }
  return unpacked;
}

// One product's activations and results.
struct Product {
  const QuantizedWeights& weights;
  const ActivationRun* x;  // [tile of rows][run][row of the tile]
  int64_t rows;
  const float* residual;
  float* out;

  // Computes one task's share (`part` of `parts`) of the outputs of `matrix`. The matrix starts at column
  // `first_output` of `out`.
  //
  // The strips are divided into kStrips sections, and a tile takes one strip from each. So the weights
  // are read as long sequential streams.
  template <class Format>
  void multiply(const PackedMatrix& matrix, int64_t first_output, int64_t part, int64_t parts) const {
    const int64_t section = ceil_div(matrix.num_strips(), kStrips), runs = matrix.runs();
    const bool unpacks = rows >= kRowsToUnpack && Format::kBits < 8;
    Strips strips{{}, matrix.blocks, matrix.block_runs, matrix.block_bytes * kLanes};
    // Each tile of rows prefetches its share of the next strips, which keeps the memory bus busy throughout.
    Prefetch ahead{{}, ceil_div(matrix.strip_bytes(), runs * ceil_div(rows, kRows))};
    const int64_t bytes_ahead = rows > kRows ? matrix.strip_bytes() : kBytesAhead + (Format::kRuns ? strips.block_stride : 0);
    for (int64_t first = section * part / parts; first < section * (part + 1) / parts; ++first) {
      for (int s = 0; s < kStrips; ++s) {
        strips.starts[s] = matrix.strip(std::min(first + s * section, matrix.num_strips() - 1));
        ahead.starts[s] = strips.starts[s] + bytes_ahead;
      }
      const Strips unpacked = unpacks ? unpack<Format>(strips) : strips;
      for (int64_t row = 0; row < rows; row += kRows) {
        const int64_t count = std::min<int64_t>(rows - row, kRows);
        Vec totals[kRows][kStrips];
        if (unpacks && count == kRows) {
          tile<kRows, Unpacked<Format>>(unpacked, x + row * runs, ahead, totals);
        } else {
          with_constant<kRows>(count, [&](auto size) { tile<size(), Format>(strips, x + row * runs, ahead, totals); });
        }
        for (int s = 0; s < kStrips; ++s) {
          ahead.starts[s] += ahead.pace * runs;
          int64_t column = (first + s * section) * kLanes;
          for (int r = 0; r < count && column < matrix.outputs; ++r)
            store_sums(totals[r][s], matrix.outputs - column, first_output + column, row + r);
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
  int64_t parts = threads->size() == 1 ? 1 : kTasksPerThread * threads->size();
  threads->run(weights->num_matrices * parts, [&](int64_t task) {
    const PackedMatrix* matrix = weights->matrices;
    int64_t first_output = 0;
    for (int64_t i = 0; i < task / parts; ++i) first_output += matrix++->outputs;
    matrix->with_format([&](auto format) {
      product.multiply<decltype(format)>(*matrix, first_output, task % parts, parts);
    });
  });
}
