# The flags of kvrelay-router, of the two worker programs and of `kvrelay serve`.
# A switch takes no value. An on-off flag takes a word that YAML reads as a boolean.
# The section vllm says what to write in place of vLLM's spellings.
# This file is written by: python -m tests.deploy.generated_files
router:
  admin-key: value
  allow-insecure: switch
  allow-plaintext: switch
  allowed-hosts: value
  allowed-origins: value
  api-key: value
  api-keys-file: value
  chat-template: value
  cluster-secret: value
  config: value
  context-length: value
  decode: value
  drain-timeout: value
  failover-timeout: value
  hang-timeout: value
  host: value
  itl-target: value
  log-requests: switch
  max-concurrent-requests: value
  metrics-key: value
  otlp-traces-endpoint: value
  policy: value
  port: value
  prefill: value
  reasoning-parser: value
  revision: value
  served-model-name: value
  ssl-certfile: value
  ssl-keyfile: value
  tool-call-parser: value
  ttft-target: value
  worker-api-key: value
  worker-api-key-file: value
serve:
  admin-key: value
  advertise-host: value
  allow-insecure: switch
  allow-plaintext: switch
  allowed-hosts: value
  allowed-origins: value
  api-key: value
  api-keys-file: value
  autoscale: switch
  chat-template: value
  chunked-prefill-size: value
  cluster-secret: value
  config: value
  context-length: value
  cpu-kernels: value
  cpus-per-rank: value
  decode: value
  decode-advertise-host: value
  decode-chunked-prefill-size: value
  decode-cpu-kernels: value
  decode-device: value
  decode-disable-cuda-graph: switch
  decode-disaggregation-ib-device: value
  decode-dtype: value
  decode-enable-fault-injection: switch
  decode-enable-hisparse: switch
  decode-ep-size: value
  decode-handoff-timeout: value
  decode-hisparse-device-buffer-size: value
  decode-hisparse-host-tokens: value
  decode-hisparse-top-k: value
  decode-host-cache-tokens: value
  decode-kv-cache-dtype: value
  decode-kv-checksums: on-off
  decode-kv-events-config: value
  decode-max-local-prefill-tokens: value
  decode-max-mamba-cache-size: value
  decode-max-queued-requests: value
  decode-max-running-requests: value
  decode-max-total-tokens: value
  decode-mem-fraction-static: value
  decode-overlap-schedule: on-off
  decode-page-size: value
  decode-pp-layer-partition: value
  decode-pp-size: value
  decode-quantization: value
  decode-speculative-algorithm: on-off
  decode-speculative-draft-model-path: value
  decode-speculative-num-draft-tokens: value
  decode-storage-cache: value
  decode-storage-cache-gb: value
  decode-swa-full-tokens-ratio: value
  decode-threads: value
  decode-tp-size: value
  decode-transfer-backend: value
  decode-transfer-timeout: value
  decode-trusted-network: switch
  device: value
  disable-cuda-graph: switch
  disaggregation-ib-device: value
  drain-timeout: value
  dtype: value
  enable-fault-injection: switch
  enable-hisparse: switch
  ep-size: value
  failover-timeout: value
  handoff-timeout: value
  hang-timeout: value
  hisparse-device-buffer-size: value
  hisparse-host-tokens: value
  hisparse-top-k: value
  host: value
  host-cache-tokens: value
  itl-target: value
  kv-cache-dtype: value
  kv-checksums: on-off
  kv-events-config: value
  log-requests: switch
  max-concurrent-requests: value
  max-local-prefill-tokens: value
  max-mamba-cache-size: value
  max-queued-requests: value
  max-running-requests: value
  max-total-tokens: value
  max-workers: value
  mem-fraction-static: value
  metrics-key: value
  min-workers: value
  multi-node: switch
  otlp-traces-endpoint: value
  overlap-schedule: on-off
  page-size: value
  policy: value
  port: value
  pp-layer-partition: value
  pp-size: value
  prefill: value
  prefill-advertise-host: value
  prefill-chunked-prefill-size: value
  prefill-cpu-kernels: value
  prefill-device: value
  prefill-disable-cuda-graph: switch
  prefill-disaggregation-ib-device: value
  prefill-dtype: value
  prefill-enable-fault-injection: switch
  prefill-enable-hisparse: switch
  prefill-ep-size: value
  prefill-handoff-timeout: value
  prefill-hisparse-device-buffer-size: value
  prefill-hisparse-host-tokens: value
  prefill-hisparse-top-k: value
  prefill-host-cache-tokens: value
  prefill-kv-cache-dtype: value
  prefill-kv-checksums: on-off
  prefill-kv-events-config: value
  prefill-max-local-prefill-tokens: value
  prefill-max-mamba-cache-size: value
  prefill-max-queued-requests: value
  prefill-max-running-requests: value
  prefill-max-total-tokens: value
  prefill-mem-fraction-static: value
  prefill-overlap-schedule: on-off
  prefill-page-size: value
  prefill-pp-layer-partition: value
  prefill-pp-size: value
  prefill-quantization: value
  prefill-speculative-algorithm: on-off
  prefill-speculative-draft-model-path: value
  prefill-speculative-num-draft-tokens: value
  prefill-storage-cache: value
  prefill-storage-cache-gb: value
  prefill-swa-full-tokens-ratio: value
  prefill-threads: value
  prefill-tp-size: value
  prefill-transfer-backend: value
  prefill-transfer-timeout: value
  prefill-trusted-network: switch
  quantization: value
  reasoning-parser: value
  revision: value
  routers: value
  served-model-name: value
  speculative-algorithm: on-off
  speculative-draft-model-path: value
  speculative-num-draft-tokens: value
  ssl-certfile: value
  ssl-keyfile: value
  storage-cache: value
  storage-cache-gb: value
  swa-full-tokens-ratio: value
  threads: value
  tool-call-parser: value
  tp-size: value
  transfer-backend: value
  transfer-timeout: value
  trusted-network: switch
  ttft-target: value
  worker-api-key: value
  worker-api-key-file: value
vllm:
  async-scheduling: use overlap-schedule, with on or off
  block-size: use page-size
  data-parallel-size: start several workers, as with `kvrelay serve --prefill N --decode N`
  disable-log-requests: 'leave it out: requests are logged only with log-requests'
  distributed-executor-backend: use multi-node to spread over Ray's nodes
  enable-auto-tool-choice: 'leave it out: that feature is always on'
  enable-chunked-prefill: 'leave it out: that feature is always on'
  enable-expert-parallel: use ep-size, with the value of tp-size
  enable-log-requests: use log-requests
  enable-prefix-caching: 'leave it out: that feature is always on'
  enforce-eager: use disable-cuda-graph
  gpu-memory-utilization: use mem-fraction-static, which leaves out activations
  kv-cache-memory-bytes: use max-total-tokens, in tokens
  kv-offloading-backend: use host-cache-tokens or storage-cache
  kv-offloading-size: use host-cache-tokens, in tokens
  kv-transfer-config: use transfer-backend
  max-model-len: use context-length
  max-num-batched-tokens: use chunked-prefill-size, which counts only prompt tokens
  max-num-seqs: use max-running-requests
  model: give the model as the first argument, with no flag
  num-gpu-blocks-override: use max-total-tokens, in tokens
  pipeline-parallel-size: use pp-size
  scheduling-policy: 'leave it out: a request''s `priority` always counts'
  shutdown-timeout: use drain-timeout
  spec-method: use speculative-algorithm
  spec-model: use speculative-draft-model-path
  spec-tokens: use speculative-num-draft-tokens
  speculative-config: use speculative-algorithm, speculative-draft-model-path and speculative-num-draft-tokens
  tensor-parallel-size: use tp-size
worker:
  advertise-host: value
  allow-insecure: switch
  chunked-prefill-size: value
  cluster-secret: value
  config: value
  context-length: value
  cpu-kernels: value
  device: value
  disable-cuda-graph: switch
  disaggregation-ib-device: value
  drain-timeout: value
  dtype: value
  enable-fault-injection: switch
  enable-hisparse: switch
  ep-size: value
  handoff-timeout: value
  hisparse-device-buffer-size: value
  hisparse-host-tokens: value
  hisparse-top-k: value
  host: value
  host-cache-tokens: value
  itl-target: value
  kv-cache-dtype: value
  kv-checksums: on-off
  kv-events-config: value
  max-local-prefill-tokens: value
  max-mamba-cache-size: value
  max-queued-requests: value
  max-running-requests: value
  max-total-tokens: value
  mem-fraction-static: value
  metrics-key: value
  metrics-port: value
  overlap-schedule: on-off
  page-size: value
  port: value
  pp-layer-partition: value
  pp-size: value
  quantization: value
  revision: value
  speculative-algorithm: on-off
  speculative-draft-model-path: value
  speculative-num-draft-tokens: value
  storage-cache: value
  storage-cache-gb: value
  swa-full-tokens-ratio: value
  threads: value
  tp-size: value
  transfer-backend: value
  transfer-timeout: value
  trusted-network: switch
  ttft-target: value
