# How to run the cluster. `roles` makes a Deployment each for routers, prefill and decode.
# `kuberay` makes a RayJob that runs `kvrelay serve`.
# The kuberay mode sends keys and KV between pods unencrypted, so it needs `trusted-network: true`
# in workers.flags.
# `router` makes only the routers, in front of the `servers` below.
mode: roles

# The URLs of vLLM, SGLang or llama.cpp servers that the routers use as decode workers, in the router
# mode or beside the workers of the roles mode. The name of a headless Service stands for all its pods:
#   - http://vllm.llm.svc:8000?kv_events=tcp://*:5557&replay=tcp://*:5558
servers: []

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

storageCache:
  # A PersistentVolumeClaim for the storage tier of the prefix cache. Every worker mounts it at
  # /storage, so across nodes it must be ReadWriteMany. `storage-cache-gb` in workers.flags limits its use.
  existingClaim: ""

secrets:
  # A Secret with the keys api-key, admin-key, metrics-key and cluster-secret, and hf-token for a
  # gated model. Without one, the chart makes random keys, and keeps them across upgrades.
  existingSecret: ""
  # A Secret whose key api-keys.yaml lists the teams, for --api-keys-file. Running routers follow its
  # changes. With it, the api-key above is optional.
  apiKeysSecret: ""
  # A Secret whose key worker-api-key is the API key of the `servers`. Running routers follow its changes.
  workerApiKeySecret: ""
  # A Secret of type kubernetes.io/tls with the routers' certificate. Without one, the chart makes a
  # certificate and keeps it across upgrades. For plain HTTP, as behind a proxy or a mesh that has
  # TLS, set `allow-plaintext: true` in router.flags.
  tlsSecret: ""
  tlsNames: [] # More DNS names and addresses for the chart's own certificate, such as a LoadBalancer's.

drainSeconds: 30 # How long a pod that is stopping may take to finish its requests.
startupSeconds: 1800 # How long a pod may take to download and load the model.

upgrade: # In the roles mode, an old worker serves beside its ready successor for the sum of these.
  dnsCacheSeconds: 30 # How long the cluster's DNS caches may keep an answer. Add up chained caches.
  routerSwapSeconds: 30 # How long new routers may then take to become ready and replace the old ones.

# Each `flags` below takes the keys of a kvrelay config file, as in `max-total-tokens: 65536`.
# `ttft-target` and `itl-target` go to the routers and to every worker, from any one section.
router:
  replicas: 2
  maxSurge: 100% # The extra pods that an upgrade starts before it stops an old one.
  flags: {}
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # Empty spreads the pods over nodes, where that is possible. A constraint that has no labelSelector
  # gets one for the pods of its role.
  topologySpreadConstraints: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraEnv: [] # An entry replaces the chart's own variable of the same name.
  extraVolumes: []
  extraVolumeMounts: []

workers:
  flags: {} # Flags for both prefill and decode.
  sharedMemory: 1Gi # The size of /dev/shm, for NCCL, UCX and Ray. It counts as the pod's memory.
  rdma:
    resource: "" # The resource name of an RDMA device plugin, as in rdma/hca_shared_devices_a.
    count: 1

prefill:
  replicas: 1
  # The extra pods that an upgrade starts before it stops an old one, as a number or a percentage.
  # 0 stops an old pod first, for a cluster that has no spare GPU. null means 0 for a role that has
  # GPUs and several pods, and otherwise 1.
  maxSurge: null
  gpus: 0 # GPUs of each pod: pp-size times tp-size, or 0 to run on the CPU.
  flags: {}
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {cpu: "2", memory: 4Gi} # A worker sizes its threads and KV pool from these limits.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

decode:
  replicas: 1
  maxSurge: null
  gpus: 0
  flags: {}
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {cpu: "2", memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

service:
  type: ClusterIP
  port: 8000

ingress:
  enabled: false
  className: ""
  annotations: {} # Added to the chart's own, which are for ingress-nginx.
  hosts: [] # As in {host: llm.example.com, paths: [{path: /v1}]}. Without paths, every route is exposed.
  tls: [] # As in {secretName: llm-tls, hosts: [llm.example.com]}.
  allowPlaintext: false # Allows an empty `tls`, for a load balancer that has its own certificate.

serviceAccount:
  create: false
  name: "" # Empty means the release's name if `create` is set, and otherwise the namespace's default.
  annotations: {}

autoscaling:
  # In the roles mode, KEDA follows the routers' metric kvrelay_wanted_workers. In the kuberay mode,
  # `kvrelay serve --autoscale` asks Ray's autoscaler for pods. A role with `replicas: 0` stays off.
  enabled: false
  prefill: {minReplicas: 1, maxReplicas: 4}
  decode: {minReplicas: 1, maxReplicas: 4}
  scaleDownSeconds: 300 # How long fewer workers must have been wanted before a pod is stopped.
  # The rest is for the roles mode.
  prometheusUrl: "" # As in http://prometheus-operated.monitoring:9090.
  selector: {} # The labels of this release's series. Empty means those that the ServiceMonitor gives.
  authModes: "" # If Prometheus needs credentials: KEDA's authModes, and a TriggerAuthentication.
  authenticationRef: {}

disruptionBudgets:
  enabled: true # Lets Kubernetes evict only one pod of each role at a time.

networkPolicy:
  # Lets only this release's pods reach the workers. Mooncake and NIXL do not authenticate callers.
  enabled: true
  clients: [] # Who may reach the routers, as NetworkPolicy peers. Empty allows anyone.
  monitoring: [] # Who may reach the workers' metrics port. The routers export the same figures.
  rayOperator: # Who may reach Ray's dashboard: KubeRay's operator, installed with Helm or with kustomize.
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: kuberay-operator}
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: kuberay, app.kubernetes.io/component: kuberay-operator}

monitoring:
  serviceMonitor: false # A ServiceMonitor. It needs the Prometheus operator.
  alerts: false # A PrometheusRule with the alerts. It needs the Prometheus operator.
  dashboard: false # A ConfigMap with the dashboard, for Grafana's sidecar to load.
  labels: {} # The labels by which Prometheus selects the ServiceMonitor and the PrometheusRule.
  interval: 15s
  # With secrets.tlsSecret: a name in that certificate, for Prometheus to verify. Prometheus trusts
  # the ca.crt of the same Secret.
  serverName: ""

rayVersion: 2.61.0 # The version of Ray in the image, for the kuberay mode. At least 2.52.0.

head: # Ray's head pod, in the kuberay mode.
  resources:
    requests: {cpu: "1", memory: 4Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
