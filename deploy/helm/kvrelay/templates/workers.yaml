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
  replicas: {{ (get $.Values $role).replicas }}
  {{- if (get $.Values $role).gpus }}
  strategy: # Stop an old pod before starting a new one, because there may be no spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  progressDeadlineSeconds: {{ add $.Values.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "kvrelay.selector" $of | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvrelay.labels" $ | nindent 8 }}
        {{- include "kvrelay.selector" $of | nindent 8 }}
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
