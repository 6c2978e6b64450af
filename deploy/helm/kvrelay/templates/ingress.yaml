{{- if (.Values.ingress).enabled }}
{{- $ingress := .Values.ingress }}
{{- if not (or $ingress.tls $ingress.allowPlaintext) }}
  {{- fail "Without ingress.tls, keys and prompts would reach the Ingress unencrypted. Set ingress.tls; or, if the load balancer has a certificate of its own, ingress.allowPlaintext=true." }}
{{- end }}
{{- if not $ingress.hosts }}{{ fail "ingress.hosts is empty. Give an entry such as {host: llm.example.com}." }}{{ end }}
{{- /* ingress-nginx's defaults would refuse long prompts, and cut off a reply that takes a minute. */}}
{{- $annotations := dict
  "nginx.ingress.kubernetes.io/backend-protocol" (include "kvrelay.tlsSecret" . | empty | ternary "HTTP" "HTTPS")
  "nginx.ingress.kubernetes.io/proxy-body-size" "0"
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-request-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600" }}
{{- range $name, $value := $ingress.annotations }}{{ $_ := set $annotations $name $value }}{{ end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "kvrelay.name" . }}
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
  annotations: {{ include "kvrelay.inline" $annotations }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tls }}
  tls: {{ include "kvrelay.inline" . }}
  {{- end }}
  rules:
    {{- range $ingress.hosts }}
    - host: {{ quote .host }}
      http:
        paths:
          {{- range .paths | default (list (dict "path" "/")) }}
          - path: {{ quote .path }}
            pathType: {{ .pathType | default "Prefix" }}
            backend:
              service:
                name: {{ include "kvrelay.name" $ }}
                port: {name: api}
          {{- end }}
    {{- end }}
{{- end }}
