#include "threads.h"

#include "simd.h"

KV_EXPORT Threads* kv_start_threads(int64_t count) { return new Threads(count); }
KV_EXPORT void kv_stop_threads(Threads* threads) { delete threads; }
