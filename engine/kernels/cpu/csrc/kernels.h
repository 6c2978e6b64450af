// The kernels that other kernels call, and that replay.cpp repeats. Each definition documents its arguments.
#pragma once

#include "simd.h"

class ThreadPool;
struct DeltaNetWeights;
struct Experts;
struct PackedWeights;
struct PagedBatch;
struct QuantizedWeights;
struct RecurrentBatch;

KV_EXPORT void kv_linear(ThreadPool*, const PackedWeights*, const float*, int64_t, const float*, float*);
KV_EXPORT void kv_quantized_linear(ThreadPool*, const QuantizedWeights*, const float*, int64_t, const float*, float*);
KV_EXPORT void kv_rms_norm(ThreadPool*, const float*, const float*, float*, int64_t, int64_t, float);
KV_EXPORT void kv_norm_heads(ThreadPool*, float*, const float*, int64_t, int64_t, int64_t, int64_t, float);
KV_EXPORT void kv_silu_mul(ThreadPool*, const float*, float*, int64_t, int64_t);
KV_EXPORT void kv_gelu_mul(ThreadPool*, const float*, float*, int64_t, int64_t);
KV_EXPORT void kv_store(ThreadPool*, const PagedBatch*, int64_t, const float*);
KV_EXPORT void kv_attend(ThreadPool*, const PagedBatch*, int64_t, int64_t, const float*, const float*, float*);
KV_EXPORT void kv_sigmoid_mul(ThreadPool*, const float*, const float*, float*, int64_t, int64_t, int64_t);
KV_EXPORT void kv_take_columns(ThreadPool*, const float*, const int64_t*, float*, int64_t, int64_t, int64_t);
KV_EXPORT void kv_experts(ThreadPool*, const Experts*, const float*, const float*, int64_t, const float*, float*);
KV_EXPORT void kv_delta_net(ThreadPool*, const RecurrentBatch*, int64_t, const DeltaNetWeights*, const float*,
                            const float*, float*);
