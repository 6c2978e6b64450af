# Values that turn on every optional part of the chart.
secrets: {apiKeysSecret: teams}
storageCache: {existingClaim: pages}
serviceAccount:
  create: true
  annotations: {cloud: reader}
ingress:
  enabled: true
  className: nginx
  annotations: {nginx.ingress.kubernetes.io/proxy-read-timeout: "600"}
  hosts: [{host: a.test, paths: [{path: /v1}]}, {host: b.test}]
  tls: [{secretName: public, hosts: [a.test, b.test]}]
monitoring: {serviceMonitor: true, alerts: true, dashboard: true}
autoscaling:
  enabled: true
  prometheusUrl: http://prometheus:9090
  decode: {minReplicas: 2, maxReplicas: 6}
  authModes: bearer
  authenticationRef: {name: prometheus}
router:
  <<: &pod
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: In, values: [llm]}]}]
    topologySpreadConstraints:
      - {maxSkew: 2, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: DoNotSchedule}
    podAnnotations: {sidecar.istio.io/inject: "false"}
    podLabels: {cost-center: "42"}
    extraEnv: [{name: HF_TOKEN, value: own}]
    extraVolumes: [{name: certificates, secret: {secretName: company-ca}}]
    extraVolumeMounts: [{name: certificates, mountPath: /certificates}]
  priorityClassName: router
prefill: {<<: *pod, priorityClassName: prefill}
decode: {<<: *pod, priorityClassName: decode}
head: {<<: *pod, priorityClassName: head}
