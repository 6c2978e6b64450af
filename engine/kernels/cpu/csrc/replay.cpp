// Runs a recorded list of kernel calls, with no Python between them. recording.py makes the list.
#include <utility>

#include "simd.h"

class ThreadPool;
struct PackedWeights;
struct PagedBatch;
struct QuantizedWeights;

extern "C" {
void kv_linear(ThreadPool*, const PackedWeights*, const float*, int64_t, const float*, float*);
void kv_quantized_linear(ThreadPool*, const QuantizedWeights*, const float*, int64_t, const float*, float*);
void kv_rms_norm(ThreadPool*, const float*, const float*, float*, int64_t, int64_t, float);
void kv_norm_heads(ThreadPool*, float*, const float*, int64_t, int64_t, int64_t, int64_t, float);
void kv_silu_mul(ThreadPool*, const float*, float*, int64_t, int64_t);
void kv_gelu_mul(ThreadPool*, const float*, float*, int64_t, int64_t);
void kv_store(ThreadPool*, const PagedBatch*, int64_t, const float*);
void kv_attend(ThreadPool*, const PagedBatch*, int64_t, int64_t, const float*, float*);
}

struct RecordedCall {  // Mirrored in recording.py.
  int64_t kernel;
  uint64_t arguments[8];  // Each holds the bytes of one argument, at its start.
};

namespace {

template <class... Arguments, size_t... Index>
void call(void (*kernel)(Arguments...), const RecordedCall& recorded, std::index_sequence<Index...>) {
  kernel(read_as<Arguments>(recorded.arguments + Index)...);
}

template <class... Arguments>
void call(void (*kernel)(Arguments...), const RecordedCall& recorded) {
  call(kernel, recorded, std::index_sequence_for<Arguments...>{});
}

}  // namespace

KV_EXPORT void kv_replay(const RecordedCall* calls, int64_t count) {
  for (const RecordedCall* recorded = calls; recorded < calls + count; ++recorded) {
    switch (recorded->kernel) {  // The numbers follow _KERNELS in recording.py.
      case 0: call(kv_linear, *recorded); break;
      case 1: call(kv_quantized_linear, *recorded); break;
      case 2: call(kv_rms_norm, *recorded); break;
      case 3: call(kv_norm_heads, *recorded); break;
      case 4: call(kv_silu_mul, *recorded); break;
      case 5: call(kv_gelu_mul, *recorded); break;
      case 6: call(kv_store, *recorded); break;
      case 7: call(kv_attend, *recorded); break;
    }
  }
}
