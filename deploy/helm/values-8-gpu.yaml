# One node with 8 GPUs and RDMA: four prefill workers of one GPU, and two decode workers of two.
mode: roles
image:
  repository: kvrelay
  tag: 0.1.0
model: Qwen/Qwen3-14B
modelCache:
  existingClaim: models # The claim must be ReadWriteMany, unless the routers run on the GPU node too.
secrets:
  existingSecret: kvrelay
  tlsSecret: kvrelay-tls
drainSeconds: 120
router:
  replicas: 2
  flags:
    served-model-name: qwen3-14b
    log-requests: true
  resources:
    requests: {cpu: "2", memory: 2Gi}
    limits: {memory: 2Gi}
workers:
  flags:
    # By default KV moves over encrypted TCP. The next line allows NIXL and Mooncake, which use RDMA
    # but do not authenticate: whoever reaches a worker's pod could then read and write the prompts' KV.
    # trusted-network: true
    mem-fraction-static: 0.85
  sharedMemory: 8Gi
  rdma:
    resource: rdma/hca_shared_devices_a
prefill:
  replicas: 4
  maxSurge: 0 # No GPU is spare, so an upgrade stops an old pod before it starts a new one.
  gpus: 1
  flags:
    chunked-prefill-size: 8192
  resources:
    requests: {cpu: "8", memory: 64Gi}
    limits: {cpu: "8", memory: 64Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
decode:
  replicas: 2
  maxSurge: 0
  gpus: 2
  flags:
    tp-size: 2
    max-running-requests: 256
  resources:
    requests: {cpu: "12", memory: 96Gi}
    limits: {cpu: "12", memory: 96Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
monitoring:
  serviceMonitor: true
  alerts: true
  dashboard: true
  serverName: kvrelay.example.com
