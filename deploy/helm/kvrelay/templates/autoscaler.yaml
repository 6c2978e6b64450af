{{- if and (.Values.autoscaling).enabled (eq .Values.mode "roles") }}
{{- $autoscaling := .Values.autoscaling }}{{ $name := include "kvrelay.name" . }}
{{- $prometheus := required "autoscaling.prometheusUrl is empty. Give the URL of the Prometheus that scrapes the routers." $autoscaling.prometheusUrl }}
{{- if not (or $autoscaling.selector .Values.monitoring.serviceMonitor) }}
  {{- fail "The autoscaler reads the routers' metrics from Prometheus. Set monitoring.serviceMonitor=true; or, if you scrape the routers in another way, set autoscaling.selector to the labels of those series." }}
{{- end }}
{{- $matchers := list }}
{{- range $label, $value := $autoscaling.selector | default (dict "namespace" .Release.Namespace "job" $name) }}
  {{- $matchers = append $matchers (printf "%s=%q" $label $value) }}
{{- end }}
{{- range $role := list "prefill" "decode" }}
{{- $replicas := include "kvrelay.replicas" (list $ $role) | fromJson }}
{{- if $replicas.start }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "kvrelay.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $name }}-{{ $role }}}
  minReplicaCount: {{ $replicas.min }}
  maxReplicaCount: {{ $replicas.max }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ dig "scaleDownSeconds" 300 $autoscaling }}
          policies: [{type: Pods, value: 1, periodSeconds: 60}]
  triggers:
    - type: prometheus
      metricType: AverageValue # With a threshold of 1, the number of pods is the query's result.
      metadata:
        serverAddress: {{ quote $prometheus }}
        # Each router reports the number for the whole cluster.
        query: {{ printf "max(kvrelay_wanted_workers{%s, role=%q})" (join ", " $matchers) $role | quote }}
        threshold: "1"
        ignoreNullValues: "false" # While the metric is missing, keep the pods that there are.
        {{- with $autoscaling.authModes }}
        authModes: {{ quote . }}
        {{- end }}
      {{- with $autoscaling.authenticationRef }}
      authenticationRef: {{ include "kvrelay.inline" . }}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
