// Describes one step's sequences, and their pages in a KV pool of [page][kv head][layer][K, V].
// `AttentionInputs` in kernels/base.py has the same fields.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

// Whether a pool of T is quantized. engine/kernels/reference/int8_kv.py defines that format.
template <class T>
constexpr bool kHasScales = std::is_same_v<T, int8_t>;

struct PagedBatch {  // Mirrored in library.py.
  void* pool;
  const int32_t* query_starts;  // [sequences + 1]: a sequence's first row in the batch.
  const int32_t* lengths;       // [sequences]: a sequence's tokens, including this step's.
  const int32_t* page_tables;   // [sequences][max_pages]
  const float *cos, *sin;       // [rows][head_dim / 2]
  int64_t dtype, sequences, max_pages, layers, heads, kv_heads, head_dim, page_size;

  // A row of qkv is the query heads, the key heads, then the value heads.
  int64_t qkv_width() const { return (heads + 2 * kv_heads) * head_dim; }

  int64_t sequence_of(int64_t row) const {
    return std::upper_bound(query_starts, query_starts + sequences, row) - query_starts - 1;
  }

  int64_t position(int64_t sequence, int64_t row) const {
    return lengths[sequence] - (query_starts[sequence + 1] - row);
  }

  // Points to K in one of a sequence's pages, as [dim][token]. V follows it, as [token][dim].
  // In a quantized pool, V is followed by a float scale for each key, and then by one for each value.
  template <class T>
  T* block(int64_t sequence, int64_t page_index, int64_t kv_head, int64_t layer) const {
    int64_t page = page_tables[sequence * max_pages + page_index];
    int64_t vector_items = head_dim + (kHasScales<T> ? sizeof(float) : 0);
    return static_cast<T*>(pool) + ((page * kv_heads + kv_head) * layers + layer) * 2 * page_size * vector_items;
  }

  // Points to the keys' scales in a block of a quantized pool.
  float* scales(int8_t* block) const { return reinterpret_cast<float*>(block + 2 * page_size * head_dim); }

  // Applies RoPE to one head of one row, multiplies by `scale`, and writes the result to `out`.
  void rotate(int64_t row, const float* head, float scale, float* out) const {
    int64_t half = head_dim / 2;
    const float *c = cos + row * half, *s = sin + row * half;
    for (int64_t i = 0; i < half; ++i) out[i] = (head[i] * c[i] - head[half + i] * s[i]) * scale;
    for (int64_t i = 0; i < half; ++i) out[half + i] = (head[half + i] * c[i] + head[i] * s[i]) * scale;
  }

  // The largest power of two that divides the head size.
  int64_t hadamard_size() const { return head_dim & -head_dim; }

  // Applies the Walsh-Hadamard transform to each run of `hadamard_size` items of a head, in place.
  // The dot product of two transformed heads is `hadamard_size` times that of the original heads.
  void hadamard(float* head) const {
    for (int64_t i = 0; i < head_dim; i += 2) butterfly(head + i, 1);
    if (hadamard_size() > 2)  // A constant distance lets the compiler vectorize these two passes.
      for (int64_t i = 0; i < head_dim; i += 4) butterfly(head + i, 2);
    for (int64_t distance = 4; distance < hadamard_size(); distance *= 2)
      for (int64_t i = 0; i < head_dim; i += 2 * distance) butterfly(head + i, distance);
  }

  static void butterfly(float* items, int64_t distance) {
    for (int64_t i = 0; i < distance; ++i) {
      float a = items[i], b = items[distance + i];
      items[i] = a + b, items[distance + i] = a - b;
    }
  }
};
