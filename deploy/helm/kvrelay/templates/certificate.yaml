{{- $secret := include "kvrelay.tlsSecret" . }}
{{- if and $secret (not .Values.secrets.tlsSecret) }}
{{- $name := include "kvrelay.name" . }}{{ $inNamespace := print $name "." .Release.Namespace }}
{{- $hosts := list $name $inNamespace (print $inNamespace ".svc") (print $inNamespace ".svc.cluster.local") "localhost" }}
{{- $addresses := list "127.0.0.1" }}
{{- range .Values.secrets.tlsNames }}
  {{- if regexMatch "^[0-9.]+$|:" . }}{{ $addresses = append $addresses . }}{{ else }}{{ $hosts = append $hosts . }}{{ end }}
{{- end }}
{{- $names := concat $hosts $addresses | join " " }}
{{- $old := lookup "v1" "Secret" .Release.Namespace $secret }}{{ $data := $old.data }}
{{- if ne $names (dig "metadata" "annotations" "kvrelay/tls-names" "" $old) }}
  {{- $authority := genCA (print $name " authority") 3650 }}
  {{- $own := genSignedCert $name $addresses $hosts 3650 $authority }}
  {{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $secret }}
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
  annotations:
    kvrelay/tls-names: {{ quote $names }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
