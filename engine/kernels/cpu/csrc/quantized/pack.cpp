// Converts between a checkpoint's blocks, the packed layout of block.h, and float32 weights.
#include "../thread_pool.h"
#include "matrix.h"

namespace {

template <class Format>
void pack_row(const PackedMatrix& matrix, int64_t output, const uint8_t* blocks) {
  static thread_local std::vector<uint8_t> buffer;
  const int64_t size = matrix.block_bytes, lane = output % kLanes;
  uint8_t* block = scratch(buffer, size);
  char* to = matrix.strip(output / kLanes);
  for (int64_t b = 0; b < matrix.blocks; ++b, to += size * kLanes) {
    std::memcpy(block, blocks + b * size, size);
    Format::adjust(block);
    for (int64_t at = 0; at < size; at += Format::is_float16(at) ? 2 : 4) {
      if (Format::is_float16(at)) std::memcpy(to + at * kLanes + 2 * lane, block + at, 2);
      else std::memcpy(to + at * kLanes + 4 * lane, block + at, 4);
    }
  }
}

template <class Format>
void dequantize_row(const PackedMatrix& matrix, int64_t output, float* out) {
  const int64_t lane = output % kLanes;
  Format format;
  for (int64_t b = 0; b < matrix.blocks; ++b) {
    format.read({matrix.strip(output / kLanes) + b * matrix.block_bytes * kLanes});
    for (int run = 0; run < matrix.block_runs; ++run) {
      float offset = 0;
      if constexpr (Format::kHasOffsets) offset = format.offset(run)[lane];
      for (int word = 0; word < kRun / 4; ++word) {
        float scale = format.scale((run * kRun + 4 * word) * Format::kScalesPerRun / kRun)[lane];
        uint32_t codes = format.codes(run, word)[lane];
        for (int shift = 0; shift < 32; shift += 8) *out++ = scale * (int(codes >> shift & 255) - Format::kZeroPoint) - offset;
      }
    }
  }
}

}  // namespace

KV_EXPORT int64_t kv_strip_outputs() { return kLanes; }

// Packs the `count` outputs from `first` on. `blocks` is [output][block][byte], as in the checkpoint.
KV_EXPORT void kv_pack_blocks(const PackedMatrix* matrix, int64_t first, int64_t count, const uint8_t* blocks) {
  matrix->with_format([&](auto format) {
    for (int64_t i = 0; i < count; ++i)
      pack_row<decltype(format)>(*matrix, first + i, blocks + i * matrix->blocks * matrix->block_bytes);
  });
}

// Writes the weights of the `count` given outputs to `out`, as [count][inputs].
KV_EXPORT void kv_dequantize_rows(ThreadPool* threads, const PackedMatrix* matrix, const int64_t* outputs,
                                  int64_t count, float* out) {
  matrix->with_format([&](auto format) {
    threads->run(count, [&](int64_t i) {
      dequantize_row<decltype(format)>(*matrix, outputs[i], out + i * matrix->runs() * kRun);
    });
  });
}
