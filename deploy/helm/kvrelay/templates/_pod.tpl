{{/* The parts of a pod. Each template takes a list of the root context and a role, as in (list $ "decode"). */}}

{{- define "kvrelay.podMetadata" -}}
{{- $ := first . }}{{ $role := last . }}{{ $own := get $.Values $role }}
{{- $labels := include "kvrelay.selector" . | fromYaml }}
{{- if ne $.Values.mode "kuberay" }}{{ $labels = merge $labels (include "kvrelay.labels" $ | fromYaml) }}{{ end }}
{{- range $name, $value := $own.podLabels }}
  {{- if hasPrefix "kvrelay/" $name }}
    {{- fail (printf "%s.podLabels has %q, but the chart finds its pods by the labels that start with kvrelay/. Use another name." $role $name) }}
  {{- end }}
  {{- $_ := set $labels $name $value }}
{{- end }}
{{- $annotations := deepCopy ($own.podAnnotations | default dict) }}
{{- if and (eq $role "router") $.Values.secrets.tlsNames }}
  {{- /* Restarts the routers when the names change: a router reads its certificate only at start. */}}
  {{- $_ := set $annotations "kvrelay/tls-names" (join " " $.Values.secrets.tlsNames) }}
{{- end -}}
labels: {{- toYaml $labels | nindent 2 }}
{{- with $annotations }}
annotations: {{ include "kvrelay.inline" . }}
{{- end }}
{{- end }}

{{- define "kvrelay.pod" -}}
{{- $ := first . }}{{ $role := last . }}{{ $own := get $.Values $role }}
{{- $servesApi := has $role (list "router" "head") }}
{{- /* Only Ray's autoscaler, which runs in the head's pod, calls Kubernetes' API. */ -}}
automountServiceAccountToken: {{ and (eq $role "head") (include "kvrelay.serveConfig" $ | fromJson).autoscale | empty | not }}
{{- with include "kvrelay.serviceAccount" $ }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with $own.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 25 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with $own.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with $own.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with $own.affinity }}
affinity: {{ include "kvrelay.inline" . }}
{{- end }}
{{- $samePods := dict "matchLabels" (include "kvrelay.selector" . | fromYaml) }}
{{- $overNodes := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
topologySpreadConstraints:
  {{- range $own.topologySpreadConstraints | default (list $overNodes) }}
  - {{ set (deepCopy .) "labelSelector" (.labelSelector | default $samePods) | toYaml | indent 4 | trim }}
  {{- end }}
volumes:
  - {name: home, emptyDir: {}}
  - {name: tmp, emptyDir: {}}
  - name: shm
    emptyDir: {medium: Memory, sizeLimit: {{ $.Values.workers.sharedMemory }}}
  - name: models
    {{- with $.Values.modelCache.existingClaim }}
    persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
  {{- if and (include "kvrelay.tlsSecret" $) $servesApi }}
  - name: tls
    secret: {secretName: {{ include "kvrelay.tlsSecret" $ | quote }}}
  {{- end }}
  {{- if eq $role "head" }}
  - name: config
    configMap: {name: {{ include "kvrelay.name" $ }}}
  {{- end }}
  {{- if and $.Values.secrets.apiKeysSecret $servesApi }}
  - name: api-keys
    secret:
      secretName: {{ quote $.Values.secrets.apiKeysSecret }}
      items: [{key: api-keys.yaml, path: api-keys.yaml}]
  {{- end }}
  {{- if and $.Values.secrets.workerApiKeySecret $servesApi }}
  - name: worker-api-key
    secret:
      secretName: {{ quote $.Values.secrets.workerApiKeySecret }}
      items: [{key: worker-api-key, path: key}]
  {{- end }}
  {{- if and ($.Values.storageCache).existingClaim (ne $role "router") }}
  - name: storage
    persistentVolumeClaim: {claimName: {{ quote $.Values.storageCache.existingClaim }}}
  {{- end }}
  {{- range $own.extraVolumes }}
  - {{ include "kvrelay.inline" . }}
  {{- end }}
{{- end }}

{{- define "kvrelay.container" -}}
{{- $ := first . }}{{ $role := last . }}{{ $own := get $.Values $role }}
{{- $isWorker := has $role (list "prefill" "decode") }}
{{- $rdma := and $isWorker $.Values.workers.rdma.resource }}
{{- $resources := deepCopy $own.resources }}{{ $limits := $resources.limits | default dict }}
{{- if $own.gpus }}{{ $_ := set $limits "nvidia.com/gpu" $own.gpus }}{{ end }}
{{- if $rdma }}{{ $_ := set $limits $rdma $.Values.workers.rdma.count }}{{ end }}
{{- if $limits }}{{ $_ := set $resources "limits" $limits }}{{ end -}}
name: {{ $role }}
image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
resources: {{- toYaml $resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- if $rdma }}
    add: [IPC_LOCK]
    {{- end }}
env: {{- include "kvrelay.env" . | nindent 2 }}
volumeMounts:
  - {name: home, mountPath: /home/kvrelay}
  - {name: tmp, mountPath: /tmp}
  - {name: shm, mountPath: /dev/shm}
  - {name: models, mountPath: /models}
  {{- if and (include "kvrelay.tlsSecret" $) (not $isWorker) }}
  - {name: tls, mountPath: /etc/kvrelay/tls, readOnly: true}
  {{- end }}
  {{- if eq $role "head" }}
  - {name: config, mountPath: /etc/kvrelay/config, readOnly: true}
  {{- end }}
  {{- if and $.Values.secrets.apiKeysSecret (not $isWorker) }}
  - {name: api-keys, mountPath: /etc/kvrelay/api-keys, readOnly: true} # A subPath would never be updated.
  {{- end }}
  {{- if and $.Values.secrets.workerApiKeySecret (not $isWorker) }}
  - {name: worker-api-key, mountPath: /etc/kvrelay/worker-api-key, readOnly: true}
  {{- end }}
  {{- if and ($.Values.storageCache).existingClaim (ne $role "router") }}
  - {name: storage, mountPath: /storage}
  {{- end }}
  {{- range $own.extraVolumeMounts }}
  - {{ include "kvrelay.inline" . }}
  {{- end }}
{{- end }}

{{/* A container's variables. An entry of extraEnv replaces the chart's variable of the same name. */}}
{{- define "kvrelay.env" -}}
{{- $ := first . }}{{ $role := last . }}{{ $extra := (get $.Values $role).extraEnv }}
{{- $replaced := list }}{{ range $extra }}{{ $replaced = append $replaced .name }}{{ end }}
{{- $keys := dict "KVRELAY_CLUSTER_SECRET" "cluster-secret" "KVRELAY_METRICS_KEY" "metrics-key" "HF_TOKEN" "hf-token" }}
{{- if has $role (list "router" "head") }}
  {{- $keys = merge $keys (dict "KVRELAY_API_KEY" "api-key" "KVRELAY_ADMIN_KEY" "admin-key") }}
{{- end }}
{{- if has "POD_IP" $replaced }}{{ fail (printf "%s.extraEnv has POD_IP, which the chart sets to the pod's address. Leave it out." $role) }}{{ end -}}
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
{{- if and (eq $.Values.mode "kuberay") (not (has "RAY_memory_monitor_refresh_ms" $replaced)) }}
- {name: RAY_memory_monitor_refresh_ms, value: "0"} # KV pools fill the memory on purpose, so Ray must not kill a worker for that.
{{- end }}
{{- range $name, $key := $keys }}
{{- if not (has $name $replaced) }}
{{- $isOptional := or (eq $key "hf-token") (and (eq $key "api-key") $.Values.secrets.apiKeysSecret) }}
- name: {{ $name }}
  valueFrom:
    secretKeyRef: {name: {{ include "kvrelay.secret" $ | quote }}, key: {{ $key }}{{ if $isOptional }}, optional: true{{ end }}}
{{- end }}
{{- end }}
{{- range $extra }}
- {{ include "kvrelay.inline" . }}
{{- end }}
{{- end }}
