// Runs a recorded list of kernel calls, with no Python between them. recording.py makes the list.
#include <utility>

#include "kernels.h"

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
      case 8: call(kv_sigmoid_mul, *recorded); break;
      case 9: call(kv_take_columns, *recorded); break;
      case 10: call(kv_experts, *recorded); break;
      case 11: call(kv_delta_net, *recorded); break;
    }
  }
}
