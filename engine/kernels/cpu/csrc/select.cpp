// HiSparse's kernels: Quest's page scores, top-k selection, and swapping the selected KV in.
// `SparseKernels` in kernels/base.py documents the arguments.
#include <cmath>
#include <cstdlib>

#include "pages.h"
#include "simd.h"
#include "thread_pool.h"

struct HotSlots {  // One layer's part of `HotSlots` in kernels/base.py. Mirrored in library.py.
  const char* host;
  char* device;
  const int64_t *sources, *slots, *num_slots, *unfinished, *table_rows;
  int64_t *resident, *used, *counts;
  int64_t lines, max_units, max_slots, table_width, stride_bytes, unit_bytes, clock;
};

namespace {

constexpr int kHeads = 4;

// Computes, for kLanes pages, the most that a key could score against each of Heads queries.
// `signs` is each query's positive part, and then its negative part.
template <int Heads, class T>
void bound_tile(const float* signs, int64_t dim, const T* low, const T* high, int64_t stride,
                const T* next, float* out, int64_t width) {
  Vec above[Heads][1] = {}, below[Heads][1] = {};
  for (int64_t d = 0, at = 0; d < dim; ++d, at += stride) {
    prefetch(next + 2 * at);
    add_products(above, signs + d, 2 * dim, {load(high + at)});
    add_products(below, signs + dim + d, 2 * dim, {load(low + at)});
  }
  KV_UNROLL for (int h = 0; h < Heads; ++h) store(out + h * width, above[h][0] + below[h][0]);
}

template <class T>
void score_row(const PagedBatch& batch, int64_t row, int64_t layer, const float* qkv, float* out) {
  static thread_local std::vector<float> buffer;
  static thread_local std::vector<T> copy;
  int64_t count = batch.lengths[row], width = round_up(count, kLanes);
  int64_t dim = batch.head_dim, size = batch.page_size, heads = batch.heads;
  if (count == 0) return;
  float *bounds = scratch(buffer, (heads + 1) * width + 2 * heads * dim), *sums = bounds + heads * width;
  float* signs = sums + width;
  for (int64_t h = 0; h < heads; ++h) {
    float* own = signs + 2 * h * dim;
    batch.rotate(row, qkv + row * batch.qkv_width() + h * dim, kLog2E / std::sqrt(float(dim)), own);
    for (int64_t d = 0; d < dim; ++d) own[dim + d] = std::min(own[d], 0.f), own[d] = std::max(own[d], 0.f);
  }

  auto minima = [&](int64_t page) { return batch.block<T>(row, page / size, 0, layer) + page % size; };
  for (int64_t first = 0; first < count; first += kLanes) {
    const T *low = minima(first), *next = minima(std::min(first + size, count - 1) / size * size);
    int64_t stride = size;
    if (size % kLanes) {  // A block that is not a whole number of vectors is copied into a padded buffer.
      T* whole = scratch(copy, 2 * dim * kLanes);
      for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, count - first); ++lane)
        for (int64_t d = 0; d < 2 * dim; ++d) whole[d * kLanes + lane] = minima(first + lane)[d * size];
      low = whole, stride = kLanes;
    }
    for (int64_t h = 0; h < heads; h += kHeads)
      with_constant<kHeads>(heads - h, [&](auto some) {
        bound_tile<some()>(signs + 2 * h * dim, dim, low, low + dim * stride, stride, next,
                           bounds + h * width + first, width);
      });
  }

  std::fill_n(sums, width, 0.f);
  for (float* own = bounds; own < sums; own += width) {
    std::fill(own + count, own + width, -INFINITY);
    Vec tops = splat(-INFINITY), total = {};
    for (int64_t i = 0; i < width; i += kLanes) tops = max(tops, load(own + i));
    float top = max_of(tops);
    for (int64_t i = 0; i < width; i += kLanes) {
      store(own + i, power_of_two(load(own + i) - top));
      total += load(own + i);
    }
    Vec inverse = splat(1.f / sum_of(total));
    for (int64_t i = 0; i < width; i += kLanes) store(sums + i, multiply_add(load(own + i), inverse, load(sums + i)));
  }
  std::copy(sums + 1, sums + count, out + 1);
}

// Maps a score to an integer that sorts in the same order. NaN sorts below every number.
KV_INLINE uint32_t order_of(float score) {
  float same = score + 0.f;  // Turns -0 into +0, so that the two tie.
  uint32_t bits = read_as<uint32_t>(&same);
  return score != score ? 0 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

// Writes the indices of the `count` best scores. It first finds the lowest score that is kept, bit by
// bit, because counting vectorizes well and has no branch to mispredict.
void top_row(const float* scores, int64_t length, int64_t count, int64_t* out) {
  static thread_local std::vector<uint32_t> buffer;
  uint32_t *keys = scratch(buffer, length), least = 0;
  auto at_least = [&](uint32_t key) {
    uint32_t found = 0;
    for (int64_t i = 0; i < length; ++i) found += keys[i] >= key;
    return int64_t(found);
  };
  for (int64_t i = 0; i < length; ++i) keys[i] = order_of(scores[i]);
  for (uint32_t bit = 1u << 31; bit && length > count; bit >>= 1)
    if (at_least(least | bit) >= count) least |= bit;
  int64_t ties = count - at_least(least + 1), taken = 0;
  for (int64_t i = 0; i < length && taken < count; ++i) {
    out[taken] = i;
    taken += keys[i] > least || (keys[i] == least && ties-- > 0);
  }
  std::fill(out + taken, out + count, -1);
}

// Gives each wanted unit of one line a slot, and copies in the missing ones. Returns the hits and misses.
std::pair<int64_t, int64_t> swap_line(const HotSlots& hot, int64_t line, const int64_t* wanted, int64_t count,
                                      int64_t* out) {
  static thread_local std::vector<int64_t> slot_of, missed, oldest;
  int64_t num_slots = hot.num_slots[line], hits = 0, misses = 0;
  int64_t* resident = hot.resident + hot.table_rows[line] * hot.table_width;
  int64_t* used = hot.used + hot.table_rows[line] * hot.table_width;
  const int64_t *slots = hot.slots + line * hot.max_slots, *sources = hot.sources + line * hot.max_units;
  slot_of.resize(std::max<size_t>(slot_of.size(), hot.max_units + 1), -1);  // Every entry is -1 between calls.
  for (int64_t slot = 0; slot < num_slots; ++slot) slot_of[resident[slot] + 1] = slot;
  missed.clear();
  for (int64_t i = 0; i < count; ++i) {
    int64_t slot = slot_of[wanted[i] + 1];
    if (wanted[i] < 0) out[i] = -1;
    else if (slot < 0) missed.push_back(i);
    else out[i] = slots[slot], used[slot] = hot.clock, ++hits;
  }
  oldest.clear();
  for (int64_t slot = 0; slot < num_slots; ++slot) {
    slot_of[resident[slot] + 1] = -1;
    if (used[slot] != hot.clock) oldest.push_back(slot);
  }
  if (oldest.size() < missed.size()) std::abort();  // Cannot happen: a hot buffer holds a whole selection.
  std::partial_sort(oldest.begin(), oldest.begin() + missed.size(), oldest.end(),
                    [&](int64_t a, int64_t b) { return used[a] != used[b] ? used[a] < used[b] : a < b; });

  for (size_t n = 0; n < missed.size(); ++n) {
    int64_t unit = wanted[missed[n]], slot = oldest[n];
    bool kept = unit != hot.unfinished[line];
    resident[slot] = kept ? unit : -1, used[slot] = kept ? hot.clock : 0, misses += kept;
    out[missed[n]] = slots[slot];
    std::memcpy(hot.device + slots[slot] * hot.stride_bytes, hot.host + sources[unit] * hot.stride_bytes,
                hot.unit_bytes);
  }
  return {hits, misses};
}

}  // namespace

KV_EXPORT void kv_score_pages(ThreadPool* threads, const PagedBatch* batch, const float* qkv, float* out,
                              int64_t layer, int64_t width) {
  threads->run(batch->sequences, [&](int64_t row) {
    (batch->dtype == kFloat32 ? score_row<float> : score_row<Half>)(*batch, row, layer, qkv, out + row * width);
  });
}

KV_EXPORT void kv_top(ThreadPool* threads, const float* scores, const int64_t* lengths, int64_t* out,
                      int64_t rows, int64_t width, int64_t count) {
  threads->run(rows, [&](int64_t row) { top_row(scores + row * width, lengths[row], count, out + row * count); });
}

KV_EXPORT void kv_swap_in(ThreadPool* threads, const HotSlots* hot, const int64_t* wanted, int64_t* out,
                          int64_t count) {
  std::atomic<int64_t> hits{0}, misses{0};
  threads->run(hot->lines, [&](int64_t line) {
    auto counted = swap_line(*hot, line, wanted + line * count, count, out + line * count);
    hits += counted.first, misses += counted.second;
  });
  hot->counts[0] += hits, hot->counts[1] += misses;
}
