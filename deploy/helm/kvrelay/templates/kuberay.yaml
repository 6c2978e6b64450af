{{- if eq .Values.mode "kuberay" }}
{{- $config := dict "model" .Values.model "multi-node" true "routers" .Values.router.replicas "drain-timeout" .Values.drainSeconds }}
{{- with .Values.revision }}{{ $_ := set $config "revision" . }}{{ end }}
{{- $config = mergeOverwrite $config (include "kvrelay.flags" (list . "router") | fromJson) }}
{{- range $role := list "prefill" "decode" }}
  {{- if ne "true" (get (include "kvrelay.flags" (list $ $role) | fromJson) "trusted-network" | toString) }}
    {{- fail "The kuberay mode has no TLS for Ray, so the cluster secret and the API keys would cross the pod network unencrypted. Use mode=roles; or, if you trust that network with them and with the KV, set workers.flags.trusted-network=true." }}
  {{- end }}
  {{- $_ := set $config $role (get $.Values $role).replicas }}
  {{- range $name, $value := include "kvrelay.flags" (list $ $role) | fromJson }}
    {{- $_ := set $config (has $name (list "context-length") | ternary $name (print $role "-" $name)) $value }}
  {{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvrelay.name" . }}
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
data:
  kvrelay.yaml: | {{- toPrettyJson $config | include "kvrelay.jsonAsYaml" | nindent 4 }}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: {{ include "kvrelay.name" . }}
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
spec:
  entrypoint: kvrelay serve --config /etc/kvrelay/config/kvrelay.yaml
  submissionMode: HTTPMode
  shutdownAfterJobFinishes: true
  backoffLimit: 1000 # If Ray's head or the job's driver is lost, KubeRay starts the whole cluster again.
  rayClusterSpec:
    rayVersion: "2.52.0" # The oldest Ray with token authentication. KubeRay checks this field, not the image.
    authOptions: {mode: token} # Without a token, whoever reaches Ray could run code beside the workers.
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0", dashboard-host: 0.0.0.0, disable-usage-stats: "true"}
      template:
        metadata:
          labels: {{- include "kvrelay.selector" (list . "head") | nindent 12 }}
        spec:
          {{- include "kvrelay.pod" (list . "head") | nindent 10 }}
          containers:
            - {{ include "kvrelay.container" (list . "head") | indent 14 | trim }}
    workerGroupSpecs:
      {{- range $role := list "router" "prefill" "decode" }}
      - groupName: {{ $role }}
        replicas: {{ (get $.Values $role).replicas }}
        minReplicas: 0
        maxReplicas: 256
        rayStartParams:
          resources: {{ dict (print "kvrelay-" $role) 1 | toJson | squote | quote }}
        template:
          metadata:
            labels: {{- include "kvrelay.selector" (list $ $role) | nindent 14 }}
          spec:
            {{- include "kvrelay.pod" (list $ $role) | nindent 12 }}
            containers:
              - {{ include "kvrelay.container" (list $ $role) | indent 16 | trim }}
      {{- end }}
{{- end }}
