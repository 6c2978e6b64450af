// Writes a step's keys, after RoPE, and its values into their pages.
#include "pages.h"
#include "simd.h"
#include "threads.h"

namespace {

void write(const float* from, int64_t count, float* to, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) to[i * stride] = from[i];
}

void write(const float* from, int64_t count, Half* to, int64_t stride) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Shorts halves = to_half(load_some(from + i, count - i));
    for (int lane = 0; lane < kLanes && i + lane < count; ++lane) to[(i + lane) * stride] = Half(halves[lane]);
  }
}

template <class T>
void store_rows(Threads& threads, const PagedBatch& batch, int64_t layer, const float* qkv) {
  constexpr int64_t kRowsPerTask = 32;
  int64_t rows = batch.query_starts[batch.sequences], dim = batch.head_dim, size = batch.page_size;
  threads.run(ceil_div(rows, kRowsPerTask), [&](int64_t task) {
    static thread_local std::vector<float> buffer;
    float* rotated = scratch(buffer, dim);
    for (int64_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) {
      int64_t sequence = batch.sequence_of(row), position = batch.position(sequence, row);
      for (int64_t head = 0; head < batch.kv_heads; ++head) {
        const float* key = qkv + row * batch.qkv_width() + (batch.heads + head) * dim;
        T* block = batch.block<T>(sequence, position / size, head, layer);
        batch.rotate(row, key, 1.f, rotated);
        write(rotated, dim, block + position % size, size);
        write(key + batch.kv_heads * dim, dim, block + (size + position % size) * dim, 1);
      }
    }
  });
}

}  // namespace

KV_EXPORT void kv_store(Threads* threads, const PagedBatch* batch, int64_t layer, const float* qkv) {
  if (batch->dtype == kFloat32) store_rows<float>(*threads, *batch, layer, qkv);
  if (batch->dtype == kFloat16) store_rows<Half>(*threads, *batch, layer, qkv);
}
