#include "threads.h"

#include "simd.h"

KV_EXPORT Threads* kv_start_threads(int64_t count) { return new Threads(count); }
KV_EXPORT void kv_stop_threads(Threads* threads) { delete threads; }

// `cpus` has one for each helper. If it is null, they stay where they are.
KV_EXPORT void kv_use_threads(Threads* threads, int64_t count, const int64_t* cpus) {
  threads->use(count);
  if (cpus) threads->pin(cpus);
}

// Of the calling thread, or -1.
KV_EXPORT int64_t kv_current_cpu() {
#ifdef __linux__
  return sched_getcpu();
#else
  return -1;
#endif
}
