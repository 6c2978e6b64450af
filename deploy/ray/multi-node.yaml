# Three nodes with 8 GPUs each, and two routers behind a load balancer that has TLS.
# Needs KVRELAY_API_KEY, and KVRELAY_ADMIN_KEY to operate it from another host.
model: Qwen/Qwen3-32B
multi-node: true
device: cuda
prefill: 8
prefill-tp-size: 2
decode: 2
decode-tp-size: 4
threads: 4
transfer-backend: nixl
routers: 2
host: 0.0.0.0
allow-plaintext: true
