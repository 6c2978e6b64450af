{{/* How many pods a role has, and how an upgrade replaces them. Each template takes (list $ ROLE). */}}

{{/* JSON with a role's number of pods: `start` at install, then from `min` to `max`. */}}
{{- define "kvrelay.replicas" -}}
{{- $ := first . }}{{ $role := last . }}{{ $start := int (get $.Values $role).replicas }}
{{- $min := $start }}{{ $max := $start }}
{{- if and ($.Values.autoscaling).enabled $start (ne $role "router") }}
  {{- $bounds := get $.Values.autoscaling $role | default dict }}
  {{- $min = int ($bounds.minReplicas | default 1) }}{{ $max = int ($bounds.maxReplicas | default $start) }}
  {{- if gt $min $max }}
    {{- fail (printf "autoscaling.%s.minReplicas is %d, so its maxReplicas must be at least that, and not %d." $role $min $max) }}
  {{- end }}
{{- end }}
{{- dict "start" (max $min $start | min $max) "min" $min "max" $max | toJson }}
{{- end }}

{{/* The fields of a Deployment that decide when an old pod is stopped. */}}
{{- define "kvrelay.rollingUpdate" -}}
{{- $ := first . }}{{ $role := last . }}{{ $own := get $.Values $role }}
{{- $surge := $own.maxSurge }}{{ $overlap := 0 }}
{{- if eq $role "router" }}
  {{- /* All routers are replaced at once, so that the old ones are gone before the old workers. */}}
  {{- if kindIs "invalid" $surge }}{{ $surge = "100%" }}{{ end }}
{{- else }}
  {{- if kindIs "invalid" $surge }}
    {{- $surge = and $own.gpus (gt (int (include "kvrelay.replicas" . | fromJson).min) 1) | empty | ternary 1 0 }}
  {{- end }}
  {{- $upgrade := $.Values.upgrade | default dict }}
  {{- $overlap = add (dig "dnsCacheSeconds" 30 $upgrade) (dig "routerSwapSeconds" 30 $upgrade) }}
{{- end -}}
strategy:
  rollingUpdate: {maxSurge: {{ toJson $surge }}, maxUnavailable: {{ empty $surge | ternary 1 0 }}}
{{- if $overlap }}
minReadySeconds: {{ $overlap }} # An old worker stays until routers have found its successor in DNS.
{{- end }}
progressDeadlineSeconds: {{ add $.Values.startupSeconds $overlap 600 }}
{{- end }}
