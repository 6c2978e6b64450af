{{- $of := list . "router" }}
{{- $scheme := include "kvrelay.tlsSecret" . | empty | ternary "HTTP" "HTTPS" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvrelay.name" . }}
  labels:
    {{- include "kvrelay.labels" . | nindent 4 }}
    {{- include "kvrelay.selector" $of | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "kvrelay.selector" $of | nindent 4 }}
  ports:
    - {name: api, port: {{ .Values.service.port }}, targetPort: 8000, appProtocol: {{ lower $scheme }}}
{{- if and (eq .Values.mode "router") (not .Values.servers) }}
  {{- fail "The router mode deploys no workers. List the URLs of your vLLM, SGLang or llama.cpp servers in `servers`." }}
{{- else if and (eq .Values.mode "kuberay") .Values.servers }}
  {{- fail "The kuberay mode takes no `servers`. Use mode=router, or mode=roles to add kvrelay's own workers." }}
{{- else if and (eq .Values.mode "router") (.Values.autoscaling).enabled }}
  {{- fail "The router mode deploys no workers, so autoscaling has nothing to scale. Turn it off." }}
{{- end }}
{{- if ne .Values.mode "kuberay" }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kvrelay.name" . }}-router
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.router.replicas }}
  {{- include "kvrelay.rollingUpdate" $of | nindent 2 }}
  selector:
    matchLabels: {{- include "kvrelay.selector" $of | nindent 6 }}
  template:
    metadata: {{- include "kvrelay.podMetadata" $of | nindent 6 }}
    spec:
      {{- include "kvrelay.pod" $of | nindent 6 }}
      containers:
        - {{ include "kvrelay.container" $of | indent 10 | trim }}
          command: [kvrelay-router]
          args:
            {{- include "kvrelay.arguments" $of | nindent 12 }}
            {{- if eq .Values.mode "roles" }}
            {{- if .Values.prefill.replicas }}
            - --prefill={{ include "kvrelay.name" . }}-prefill:9000
            {{- end }}
            - --decode={{ include "kvrelay.name" . }}-decode:9000
            {{- end }}
            {{- range .Values.servers }}
            - {{ include "kvrelay.argument" (print "--decode=" .) }}
            {{- end }}
          ports:
            - {name: api, containerPort: 8000}
          lifecycle:
            preStop: # Keep serving until the Service has stopped sending requests to this pod.
              exec: {command: [sleep, "5"]}
          startupProbe:
            httpGet: {path: /health, port: api, scheme: {{ $scheme }}}
            periodSeconds: 5
            failureThreshold: {{ div $.Values.startupSeconds 5 }}
          readinessProbe:
            httpGet: {path: /ready, port: api, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: api, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
{{- end }}
