// Writes a step's keys, after RoPE, and its values into their pages.
//
// If a head's key or value does not fit the pool's dtype, the key is stored as NaN and the value as
// zeros. Every query that sees the token then gives NaN, and no other does: a mask replaces a
// hidden key's score, but a weight of 0 would not hide a NaN in a value.
#include <cmath>

#include "pages.h"
#include "simd.h"
#include "thread_pool.h"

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
bool fits(const float* items, int64_t count) {
  constexpr float kRoundsToInfinity = std::is_same_v<T, Half> ? 65520.f : INFINITY;
  int all = 1;
  for (int64_t i = 0; i < count; ++i) all &= std::fabs(items[i]) < kRoundsToInfinity;
  return all;
}

template <class T>
constexpr T kNotANumber = NAN;
template <>
constexpr Half kNotANumber<Half> = Half(0x7e00);

template <class T>
void store_rows(ThreadPool& threads, const PagedBatch& batch, int64_t layer, const float* qkv) {
  constexpr int64_t kRowsPerTask = 32;
  int64_t rows = batch.query_starts[batch.sequences], dim = batch.head_dim, size = batch.page_size;
  threads.run(ceil_div(rows, kRowsPerTask), [&](int64_t task) {
    static thread_local std::vector<float> buffer;
    float* rotated = scratch(buffer, dim);
    for (int64_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) {
      int64_t sequence = batch.sequence_of(row), position = batch.position(sequence, row);
      for (int64_t head = 0; head < batch.kv_heads; ++head) {
        const float* key = qkv + row * batch.qkv_width() + (batch.heads + head) * dim;
        const float* value = key + batch.kv_heads * dim;
        T* block = batch.block<T>(sequence, position / size, head, layer);
        T *stored_key = block + position % size, *stored_value = block + (size + position % size) * dim;
        batch.rotate(row, key, 1.f, rotated);
        if (fits<T>(rotated, dim) && fits<T>(value, dim)) {
          write(rotated, dim, stored_key, size);
          write(value, dim, stored_value, 1);
        } else {
          for (int64_t d = 0; d < dim; ++d) stored_key[d * size] = kNotANumber<T>, stored_value[d] = T{};
        }
      }
    }
  });
}

}  // namespace

KV_EXPORT void kv_store(ThreadPool* threads, const PagedBatch* batch, int64_t layer, const float* qkv) {
  if (batch->dtype == kFloat32) store_rows<float>(*threads, *batch, layer, qkv);
  if (batch->dtype == kFloat16) store_rows<Half>(*threads, *batch, layer, qkv);
}
