// The C interface of the thread pool, which `KernelThreadPool` in thread_pool.py calls.
#include "thread_pool.h"

#include "simd.h"

KV_EXPORT ThreadPool* kv_start_threads(int64_t count) { return new ThreadPool(count); }
KV_EXPORT void kv_stop_threads(ThreadPool* threads) { delete threads; }

// Resizes the pool. `cpus` has a CPU for each helper to be bound to, or is null to bind none.
KV_EXPORT void kv_use_threads(ThreadPool* threads, int64_t count, const int64_t* cpus) {
  threads->resize(count);
  if (cpus) threads->pin(cpus);
}

// The CPU that the calling thread runs on, or -1 if the system does not say.
KV_EXPORT int64_t kv_current_cpu() {
#ifdef __linux__
  return sched_getcpu();
#else
  return -1;
#endif
}
