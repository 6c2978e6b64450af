# How to run the cluster. `roles` makes a Deployment each for routers, prefill and decode.
# `kuberay` makes a RayJob that runs `kvrelay serve`.
# The kuberay mode sends keys and KV between pods unencrypted, so it needs `trusted-network: true`
# in workers.flags.
mode: roles

image:
  repository: kvrelay # No image is published: build one from deploy/Dockerfile.
  tag: "" # Empty means the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

model: HuggingFaceTB/SmolLM2-135M-Instruct # A hub name, NAME:TAG for GGUF, or a path under /models.
revision: "" # Name a commit, so that pods that start at different times load the same weights.

modelCache:
  # A PersistentVolumeClaim that every pod mounts at /models. If the pods run on several nodes, it
  # must be ReadWriteMany. Without a claim, each pod downloads into an emptyDir.
  existingClaim: ""

secrets:
  # A Secret with the keys api-key, admin-key, metrics-key and cluster-secret, and hf-token for a
  # gated model. Without one, the chart makes random keys, and keeps them across upgrades.
  existingSecret: ""
  # A Secret of type kubernetes.io/tls with the routers' certificate. Without one, the chart makes a
  # certificate and keeps it across upgrades. For plain HTTP, as behind a proxy or a mesh that has
  # TLS, set `allow-plaintext: true` in router.flags.
  tlsSecret: ""
  tlsNames: [] # More DNS names and addresses for the chart's own certificate, such as a LoadBalancer's.

drainSeconds: 30 # How long a pod that is stopping may take to finish its requests.
startupSeconds: 1800 # How long a pod may take to download and load the model.

# Each `flags` below takes the keys of a kvrelay config file, as in `max-total-tokens: 65536`.
router:
  replicas: 2
  flags: {}
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  tolerations: []

workers:
  flags: {} # Flags for both prefill and decode.
  sharedMemory: 1Gi # The size of /dev/shm, for NCCL, UCX and Ray. It counts as the pod's memory.
  rdma:
    resource: "" # The resource name of an RDMA device plugin, as in rdma/hca_shared_devices_a.
    count: 1

prefill:
  replicas: 1
  gpus: 0 # GPUs of each pod: pp-size times tp-size, or 0 to run on the CPU.
  flags: {}
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {cpu: "2", memory: 4Gi} # A worker sizes its threads and KV pool from these limits.
  nodeSelector: {}
  tolerations: []

decode:
  replicas: 1
  gpus: 0
  flags: {}
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {cpu: "2", memory: 4Gi}
  nodeSelector: {}
  tolerations: []

service:
  type: ClusterIP
  port: 8000

disruptionBudgets:
  enabled: true # Lets Kubernetes evict only one pod of each role at a time.

networkPolicy:
  # Lets only this release's pods reach the workers. Mooncake and NIXL do not authenticate callers.
  enabled: true
  clients: [] # Who may reach the routers, as NetworkPolicy peers. Empty allows anyone.
  monitoring: [] # Who may reach the workers' metrics port. The routers export the same figures.
  rayOperator: # Who may reach Ray's dashboard.
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: kuberay-operator}

monitoring:
  serviceMonitor: false # A ServiceMonitor. It needs the Prometheus operator.
  alerts: false # A PrometheusRule with the alerts. It needs the Prometheus operator.
  dashboard: false # A ConfigMap with the dashboard, for Grafana's sidecar to load.
  labels: {} # The labels by which Prometheus selects the ServiceMonitor and the PrometheusRule.
  interval: 15s
  # With secrets.tlsSecret: a name in that certificate, for Prometheus to verify. Prometheus trusts
  # the ca.crt of the same Secret.
  serverName: ""

head: # Ray's head pod, in the kuberay mode.
  resources:
    requests: {cpu: "1", memory: 4Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
