// Writes a step's keys, after RoPE, and its values into their pages.
//
// If a head's key or value does not fit the pool's dtype, the key is stored as NaN and the value as
// zeros. Every query that sees the token then gives NaN, and no other does: a mask replaces a
// hidden key's score, but a weight of 0 would not hide a NaN in a value. In an int8 pool, the NaN
// is the key's scale.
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

// Stores one head's key, after RoPE, and its value as the token `slot` of `block`.
template <class T>
void store_token(const PagedBatch& batch, const float* key, const float* value, T* block, int64_t slot) {
  int64_t dim = batch.head_dim, size = batch.page_size;
  T *stored_key = block + slot, *stored_value = block + (size + slot) * dim;
  if (fits<T>(key, dim) && fits<T>(value, dim)) {
    write(key, dim, stored_key, size);
    write(value, dim, stored_value, 1);
  } else {
    for (int64_t d = 0; d < dim; ++d) stored_key[d * size] = kNotANumber<T>, stored_value[d] = T{};
  }
}

// Writes finite numbers as codes from -127 to 127, and returns the scale that multiplies the codes.
float quantize(const float* from, int64_t count, int8_t* to, int64_t stride) {
  constexpr float kLeastScale = 0x1p-100f;  // Keeps a vector of zeros from dividing by 0.
  constexpr float kRound = 0x1.8p23f;       // Adding and subtracting it rounds to the nearest, ties to even.
  Vec largest = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    Vec x = load_some(from + i, count - i);
    largest = max(largest, max(x, -x));
  }
  float scale = std::max(max_of(largest) / 127.f, kLeastScale);
  for (int64_t i = 0; i < count; i += kLanes) {
    Vec codes = load_some(from + i, count - i) / scale + kRound - kRound;
    for (int lane = 0; lane < kLanes && i + lane < count; ++lane) to[(i + lane) * stride] = int8_t(codes[lane]);
  }
  return scale;
}

// The `store_token` of an int8 pool. Overwrites `key`.
void store_token(const PagedBatch& batch, float* key, const float* value, int8_t* block, int64_t slot) {
  int64_t dim = batch.head_dim, size = batch.page_size;
  int8_t *stored_key = block + slot, *stored_value = block + (size + slot) * dim;
  float &key_scale = batch.scales(block)[slot], &value_scale = batch.scales(block)[size + slot];
  batch.hadamard(key);
  if (fits<float>(key, dim) && fits<float>(value, dim)) {
    key_scale = quantize(key, dim, stored_key, size);
    value_scale = quantize(value, dim, stored_value, 1);
  } else {
    for (int64_t d = 0; d < dim; ++d) stored_key[d * size] = stored_value[d] = 0;
    key_scale = NAN, value_scale = 0.f;
  }
}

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
        batch.rotate(row, key, 1.f, rotated);
        store_token(batch, rotated, value, batch.block<T>(sequence, position / size, head, layer), position % size);
      }
    }
  });
}

}  // namespace

KV_EXPORT void kv_store(ThreadPool* threads, const PagedBatch* batch, int64_t layer, const float* qkv) {
  if (batch->dtype == kFloat32) store_rows<float>(*threads, *batch, layer, qkv);
  if (batch->dtype == kFloat16) store_rows<Half>(*threads, *batch, layer, qkv);
  if (batch->dtype == kInt8) store_rows<int8_t>(*threads, *batch, layer, qkv);
}
