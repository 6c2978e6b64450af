{{- if not .Values.secrets.existingSecret }}
{{- $old := (lookup "v1" "Secret" .Release.Namespace (include "kvrelay.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "kvrelay.name" . }}
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
data:
  {{- range list "api-key" "admin-key" "metrics-key" "cluster-secret" }}
  {{ . }}: {{ get $old . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
