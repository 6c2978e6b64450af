{{- if .Values.disruptionBudgets.enabled }}
{{- range $role := eq .Values.mode "router" | ternary (list "router") (list "router" "prefill" "decode") }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kvrelay.name" $ }}-{{ $role }}
  labels: {{- include "kvrelay.labels" $ | nindent 4 }}
spec:
  {{- if ne $.Values.mode "kuberay" }}
  maxUnavailable: 1
  {{- else }}
  minAvailable: {{ sub (include "kvrelay.replicas" (list $ $role) | fromJson).min 1 | max 0 }} # maxUnavailable needs an owner with a replica count, which Ray's pods lack.
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvrelay.selector" (list $ $role) | nindent 6 }}
{{- end }}
{{- end }}
