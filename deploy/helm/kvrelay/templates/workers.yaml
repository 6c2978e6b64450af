{{- if eq .Values.mode "roles" }}
{{- range $role := list "prefill" "decode" }}
{{- $of := list $ $role }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kvrelay.name" $ }}-{{ $role }}
  labels: {{- include "kvrelay.labels" $ | nindent 4 }}
spec:
  {{- if not (and ($.Values.autoscaling).enabled (get $.Values $role).replicas) }}
  replicas: {{ (get $.Values $role).replicas }}
  {{- else }}
  {{- /* Keep the running count. Dropping the field would reset it to 1 when autoscaling is turned on. */}}
  {{- with (lookup "apps/v1" "Deployment" $.Release.Namespace (print (include "kvrelay.name" $) "-" $role)).spec }}
  replicas: {{ max .replicas 1 }}
  {{- end }}
  {{- end }}
  {{- include "kvrelay.rollingUpdate" $of | nindent 2 }}
  selector:
    matchLabels: {{- include "kvrelay.selector" $of | nindent 6 }}
  template:
    metadata: {{- include "kvrelay.podMetadata" $of | nindent 6 }}
    spec:
      {{- include "kvrelay.pod" $of | nindent 6 }}
      containers:
        - {{ include "kvrelay.container" $of | indent 10 | trim }}
          command: [kvrelay-{{ $role }}]
          args:
            {{- include "kvrelay.arguments" $of | nindent 12 }}
            - --host=$(POD_IP)
            - --port=9000
            - --metrics-port=9090
          ports:
            - {name: grpc, containerPort: 9000}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            failureThreshold: {{ div $.Values.startupSeconds 5 }}
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe: # Allows 2 minutes, because a worker that has lost a rank reloads by itself.
            httpGet: {path: /health, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvrelay.name" $ }}-{{ $role }}
  labels: {{- include "kvrelay.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "kvrelay.selector" $of | nindent 4 }}
  ports:
    - {name: grpc, port: 9000}
{{- end }}
{{- end }}
