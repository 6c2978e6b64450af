{{/*
Names, labels and quoting.

`helm upgrade --reuse-values` renders this chart with an older chart's defaults. So every template
must work when a newer section is missing, as `(.Values.ingress).enabled` does.
*/}}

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

{{/* Writes a map or a list from the values on one line. */}}
{{- define "kvrelay.inline" -}}
{{- toJson . | include "kvrelay.jsonAsYaml" -}}
{{- end }}

{{/* The name of the pods' ServiceAccount. Empty for the namespace's default. */}}
{{- define "kvrelay.serviceAccount" -}}
{{- (.Values.serviceAccount).name | default ((.Values.serviceAccount).create | empty | ternary "" (include "kvrelay.name" .)) -}}
{{- end }}

{{/* KubeRay overwrites app.kubernetes.io/name on its pods, so selectors use labels of our own. */}}
{{- define "kvrelay.labels" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Takes a list of the root context and a role, as in (list $ "decode"). */}}
{{- define "kvrelay.selector" -}}
kvrelay/release: {{ (first .).Release.Name | quote }}
kvrelay/role: {{ last . }}
{{- end }}
