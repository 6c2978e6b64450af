# Three nodes with 8 GPUs each, and two routers that serve HTTPS.
# Needs KVRELAY_API_KEY, and KVRELAY_ADMIN_KEY to operate the cluster from another host.
model: Qwen/Qwen3-32B
multi-node: true
device: cuda
prefill: 8
prefill-tp-size: 2
decode: 2
decode-tp-size: 4
threads: 4
# By default KV moves over encrypted TCP. The next line allows NIXL and Mooncake, which are faster
# but do not authenticate: whoever reaches a node could then read and write the prompts' KV.
# trusted-network: true
routers: 2
host: 0.0.0.0
# The certificate that docs/deploying.md makes for Ray. Every node that runs a router needs it.
ssl-certfile: ~/.ray/tls.crt
ssl-keyfile: ~/.ray/tls.key
