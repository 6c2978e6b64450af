{{- if eq .Values.mode "kuberay" }}
{{- $config := include "kvrelay.serveConfig" . | fromJson }}
{{- $rayVersion := .Values.rayVersion | default "2.61.0" }}
{{- if semverCompare "<2.52.0" $rayVersion }}
  {{- fail (printf "rayVersion is %s, but Ray has token authentication only from 2.52.0 on. Build the image with a newer Ray." $rayVersion) }}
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
    rayVersion: {{ quote $rayVersion }}
    authOptions: {mode: token} # Without a token, whoever reaches Ray could run code beside the workers.
    {{- if $config.autoscale }}
    enableInTreeAutoscaling: true # Ray's autoscaler adds the pods that `kvrelay serve --autoscale` asks for.
    autoscalerOptions:
      idleTimeoutSeconds: {{ dig "scaleDownSeconds" 300 (.Values.autoscaling | default dict) }}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    {{- end }}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0", dashboard-host: 0.0.0.0, disable-usage-stats: "true"}
      template:
        metadata: {{- include "kvrelay.podMetadata" (list . "head") | nindent 10 }}
        spec:
          {{- include "kvrelay.pod" (list . "head") | nindent 10 }}
          containers:
            - {{ include "kvrelay.container" (list . "head") | indent 14 | trim }}
    workerGroupSpecs:
      {{- range $role := list "router" "prefill" "decode" }}
      {{- $replicas := include "kvrelay.replicas" (list $ $role) | fromJson }}
      - groupName: {{ $role }}
        replicas: {{ $replicas.start }}
        {{- if or ($.Values.autoscaling).enabled (and $config.autoscale (eq $role "router")) }}
        minReplicas: {{ $replicas.min }}
        maxReplicas: {{ $replicas.max }}
        {{- else }}
        minReplicas: 0
        maxReplicas: 256
        {{- end }}
        rayStartParams:
          resources: {{ dict (print "kvrelay-" $role) 1 | toJson | squote | quote }}
        template:
          metadata: {{- include "kvrelay.podMetadata" (list $ $role) | nindent 12 }}
          spec:
            {{- include "kvrelay.pod" (list $ $role) | nindent 12 }}
            containers:
              - {{ include "kvrelay.container" (list $ $role) | indent 16 | trim }}
      {{- end }}
{{- end }}
