{{- define "kvrelay.name" -}}
{{- (contains "kvrelay" .Release.Name | ternary .Release.Name (print .Release.Name "-kvrelay")) | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{- define "kvrelay.secret" -}}
{{- .Values.secrets.existingSecret | default (include "kvrelay.name" .) -}}
{{- end }}

{{/* The name of the Secret with the routers' certificate. Empty if the operator has allowed plain HTTP. */}}
{{- define "kvrelay.tlsSecret" -}}
{{- $flags := .Values.router.flags }}
{{- if .Values.secrets.tlsSecret }}
  {{- .Values.secrets.tlsSecret }}
{{- else if not (has true (list (get $flags "allow-plaintext") (get $flags "allow-insecure"))) }}
  {{- include "kvrelay.name" . }}-generated-tls
{{- end }}
{{- end }}

{{/* Quotes one of a container's args. Each $ is doubled, or Kubernetes would expand $(NAME). */}}
{{- define "kvrelay.argument" -}}
{{- replace "$" "$$" . | quote -}}
{{- end }}

{{/* Makes JSON safe to read as YAML: toJson leaves U+0085 unescaped, and YAML takes it for a line break. */}}
{{- define "kvrelay.jsonAsYaml" -}}
{{- replace "\u0085" "\\u0085" . -}}
{{- end }}

{{/* KubeRay overwrites app.kubernetes.io/name on its pods, so selectors use labels of our own. */}}
{{- define "kvrelay.labels" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* The templates from here on take a list of the root context and a role, as in (list $ "decode"). */}}
{{- define "kvrelay.selector" -}}
kvrelay/release: {{ (first .).Release.Name | quote }}
kvrelay/role: {{ last . }}
{{- end }}

{{- define "kvrelay.pod" -}}
{{- $ := first . }}{{ $role := last . }}{{ $own := get $.Values $role -}}
automountServiceAccountToken: false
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
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "kvrelay.selector" . | nindent 8 }}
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
  {{- if and (include "kvrelay.tlsSecret" $) (has $role (list "router" "head")) }}
  - name: tls
    secret: {secretName: {{ include "kvrelay.tlsSecret" $ | quote }}}
  {{- end }}
  {{- if eq $role "head" }}
  - name: config
    configMap: {name: {{ include "kvrelay.name" $ }}}
  {{- end }}
{{- end }}

{{- define "kvrelay.container" -}}
{{- $ := first . }}{{ $role := last . }}{{ $own := get $.Values $role }}
{{- $isWorker := has $role (list "prefill" "decode") }}
{{- $rdma := and $isWorker $.Values.workers.rdma.resource }}
{{- $resources := deepCopy $own.resources }}{{ $limits := $resources.limits | default dict }}
{{- if $own.gpus }}{{ $_ := set $limits "nvidia.com/gpu" $own.gpus }}{{ end }}
{{- if $rdma }}{{ $_ := set $limits $rdma $.Values.workers.rdma.count }}{{ end }}
{{- if $limits }}{{ $_ := set $resources "limits" $limits }}{{ end }}
{{- $keys := list "cluster-secret" "metrics-key" }}
{{- if not $isWorker }}{{ $keys = concat $keys (list "api-key" "admin-key") }}{{ end -}}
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
env:
  - name: POD_IP
    valueFrom:
      fieldRef: {fieldPath: status.podIP}
  {{- if eq $.Values.mode "kuberay" }}
  - {name: RAY_memory_monitor_refresh_ms, value: "0"} # KV pools fill the memory on purpose, so Ray must not kill a worker for that.
  {{- end }}
  {{- range $keys }}
  - name: KVRELAY_{{ snakecase . | upper }}
    valueFrom:
      secretKeyRef: {name: {{ include "kvrelay.secret" $ | quote }}, key: {{ . }}}
  {{- end }}
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ include "kvrelay.secret" $ | quote }}, key: hf-token, optional: true}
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
{{- end }}

{{/* A role's settings, as JSON. Both modes, roles and kuberay, take their settings from this template. */}}
{{- define "kvrelay.flags" -}}
{{- $ := first . }}{{ $role := last . }}{{ $own := get $.Values $role }}{{ $flags := dict }}
{{- if eq $role "router" }}
  {{- $flags = dict "host" "0.0.0.0" "port" 8000 }}
  {{- if include "kvrelay.tlsSecret" $ }}
    {{- $flags = dict "host" "0.0.0.0" "port" 8000 "ssl-certfile" "/etc/kvrelay/tls/tls.crt" "ssl-keyfile" "/etc/kvrelay/tls/tls.key" }}
  {{- end }}
  {{- with get $.Values.workers.flags "context-length" }}{{ $_ := set $flags "context-length" . }}{{ end }}
{{- else }}
  {{- $flags = mergeOverwrite (dict "device" (ternary "cuda" "cpu" (gt (int $own.gpus) 0))) (deepCopy $.Values.workers.flags) }}
{{- end }}
{{- range $name, $value := $own.flags }}{{ $_ := set $flags $name $value }}{{ end }}
{{- $ranks := mul (get $flags "pp-size" | default 1) (get $flags "tp-size" | default 1) }}
{{- if and $own.gpus (ne (int $own.gpus) (int $ranks)) }}
  {{- fail (printf "%s.gpus is %v, but its pp-size times tp-size is %v" $role $own.gpus $ranks) }}
{{- end }}
{{- toJson $flags }}
{{- end }}

{{- define "kvrelay.arguments" -}}
{{- $ := first . -}}
- {{ include "kvrelay.argument" $.Values.model }}
- --drain-timeout={{ $.Values.drainSeconds }}
{{- with $.Values.revision }}
- {{ include "kvrelay.argument" (print "--revision=" .) }}
{{- end }}
{{- range $name, $value := include "kvrelay.flags" . | fromJson }}
{{- if kindIs "bool" $value }}
{{- if $value }}
- --{{ $name }}
{{- end }}
{{- else }}
{{- range kindIs "slice" $value | ternary $value (list $value) }}
- {{ include "kvrelay.argument" (printf "--%s=%s" $name (kindIs "string" . | ternary . (toJson .))) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
