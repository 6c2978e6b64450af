{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvrelay.name" . }}
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {kvrelay/release: {{ quote .Release.Name }}}
  policyTypes: [Ingress]
  ingress:
    - from: # This release's pods may use any port, because KV transfers listen on random ports.
        - podSelector:
            matchLabels: {kvrelay/release: {{ quote .Release.Name }}}
    {{- with $policy.monitoring }}
    - from: {{ toJson . }}
      ports: [{port: 9090}]
    {{- end }}
    {{- if and (eq .Values.mode "kuberay") $policy.rayOperator }}
    - from: {{ toJson $policy.rayOperator }}
      ports: [{port: 8265}]
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvrelay.name" . }}-router
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvrelay.selector" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- with $policy.clients }}
      from: {{ concat . $policy.monitoring | toJson }}
      {{- end }}
{{- end }}
