# One node with 8 GPUs: four prefill workers of one GPU, and two decode workers of two.
# Needs KVRELAY_API_KEY.
model: Qwen/Qwen3-14B
device: cuda
prefill: 4
decode: 2
decode-tp-size: 2
threads: 4
host: 0.0.0.0
ssl-certfile: /etc/kvrelay/tls/tls.crt
ssl-keyfile: /etc/kvrelay/tls/tls.key
