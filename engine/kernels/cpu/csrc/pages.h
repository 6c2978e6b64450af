// Describes one step's sequences, and their pages in a KV pool of [page][kv head][layer][K, V].
// `AttentionInputs` in kernels/base.py has the same fields.
#pragma once

#include <algorithm>
#include <cstdint>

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
  template <class T>
  T* block(int64_t sequence, int64_t page_index, int64_t kv_head, int64_t layer) const {
    int64_t page = page_tables[sequence * max_pages + page_index];
    return static_cast<T*>(pool) + ((page * kv_heads + kv_head) * layers + layer) * 2 * page_size * head_dim;
  }

  // Applies RoPE to one head of one row, multiplies by `scale`, and writes the result to `out`.
  void rotate(int64_t row, const float* head, float scale, float* out) const {
    int64_t half = head_dim / 2;
    const float *c = cos + row * half, *s = sin + row * half;
    for (int64_t i = 0; i < half; ++i) out[i] = (head[i] * c[i] - head[half + i] * s[i]) * scale;
    for (int64_t i = 0; i < half; ++i) out[half + i] = (head[half + i] * c[i] + head[i] * s[i]) * scale;
  }
};
