# roles: a Deployment for each role. kuberay: a RayJob that runs `kvrelay serve`.
mode: roles

image:
  repository: kvrelay # Build it from deploy/Dockerfile.
  tag: "" # The chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

model: HuggingFaceTB/SmolLM2-135M-Instruct # A hub name, or a folder under /models.
revision: "" # Name a commit, so that pods that start at different times agree.

modelCache:
  # Mounted at /models in every pod, so across nodes it must be ReadWriteMany.
  # Without one, each pod downloads into an emptyDir.
  existingClaim: ""

secrets:
  # With api-key, admin-key, metrics-key and cluster-secret, and for a gated model hf-token.
  # Without one, the chart makes random keys, and keeps them across upgrades.
  existingSecret: ""
  tlsSecret: "" # Of type kubernetes.io/tls. Without one the routers speak plain HTTP.

drainSeconds: 30
startupSeconds: 1800 # For downloading and loading the model.

# In each `flags`, the keys are those of a config file, as in `max-total-tokens: 65536`.
router:
  replicas: 2
  flags: {}
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  tolerations: []

workers:
  flags: {} # For both roles.
  sharedMemory: 1Gi # /dev/shm, for NCCL, UCX and Ray. It counts as the pod's memory.
  rdma:
    resource: "" # Of a device plugin, as in rdma/hca_shared_devices_a.
    count: 1

prefill:
  replicas: 1
  gpus: 0 # Of a pod: pp-size times tp-size, or 0 for the CPU.
  flags: {}
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {cpu: "2", memory: 4Gi} # Threads and the KV pool are sized from these.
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
  enabled: true # One pod of each role at a time.

networkPolicy:
  enabled: true # Mooncake and NIXL check no one, so only this release's pods may reach the workers.
  clients: [] # Who may reach the routers, as NetworkPolicy peers. Empty lets anyone.
  monitoring: [] # Who may reach the workers' metrics port. The routers export the same figures.
  rayOperator: # Who may reach Ray's dashboard.
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: kuberay-operator}

monitoring:
  serviceMonitor: false # These two need the Prometheus operator.
  alerts: false
  dashboard: false # A ConfigMap for Grafana's sidecar.
  labels: {} # By which Prometheus selects them.
  interval: 15s
  serverName: "" # With TLS, a name in the certificate. Its authority is the secret's ca.crt.

head: # Of Ray, in the kuberay mode.
  resources:
    requests: {cpu: "1", memory: 4Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
