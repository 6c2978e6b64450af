{{- if (.Values.serviceAccount).create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kvrelay.serviceAccount" . | quote }}
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{ include "kvrelay.inline" . }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
