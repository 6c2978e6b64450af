{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "kvrelay.name" . }}
  labels: {{- merge (include "kvrelay.labels" . | fromYaml) $monitoring.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvrelay.selector" (list . "router") | nindent 6 }}
  endpoints:
    - port: api
      path: /metrics
      interval: {{ $monitoring.interval }}
      authorization:
        credentials: {name: {{ include "kvrelay.secret" . | quote }}, key: metrics-key}
      {{- with include "kvrelay.tlsSecret" . }}
      scheme: https
      tlsConfig:
        {{- if $.Values.secrets.tlsSecret }}
        serverName: {{ required "with secrets.tlsSecret, set monitoring.serverName" $monitoring.serverName | quote }}
        {{- else }}
        serverName: {{ include "kvrelay.name" $ }}
        {{- end }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
      {{- end }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "kvrelay.name" . }}
  labels: {{- merge (include "kvrelay.labels" . | fromYaml) $monitoring.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvrelay.name" . }}-dashboard
  labels:
    {{- include "kvrelay.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  kvrelay.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
