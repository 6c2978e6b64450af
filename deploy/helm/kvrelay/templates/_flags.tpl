{{/* From the `flags` sections of the values to the programs' arguments and config file. */}}

{{/*
Every `flags` section, checked against files/flags.yaml, as JSON. Each flag's value becomes the kind
that its program takes. The section "cluster" holds the flags that go to every program.
*/}}
{{- define "kvrelay.checkedFlags" -}}
{{- $ := . }}{{ $known := .Files.Get "files/flags.yaml" | fromYaml }}
{{- $onRay := eq .Values.mode "kuberay" }}{{ $checked := dict "cluster" dict }}
{{- range $section := list "router" "workers" "prefill" "decode" }}
  {{- $flags := dict }}{{ $_ := set $checked $section $flags }}{{ $isRouter := eq $section "router" }}
  {{- range $name, $value := (get $.Values $section).flags }}
    {{- $where := printf "%s.flags.%s" $section $name }}
    {{- $isTarget := has $name (list "ttft-target" "itl-target") }}
    {{- $kind := get (get $known ($isRouter | ternary "router" "worker")) $name }}
    {{- if and $onRay (not $isTarget) (ne $name "context-length") }}
      {{- $kind = get $known.serve ($isRouter | ternary $name (print "decode-" $name)) }}
    {{- end }}
    {{- if not $kind }}
      {{- include "kvrelay.refuseFlag" (dict "where" $where "name" $name "known" $known "onRay" $onRay "isRouter" $isRouter) }}
    {{- else if eq $kind "switch" }}
      {{- $word := toString $value | lower }}
      {{- if not (has $word (list "true" "yes" "on" "false" "no" "off")) }}
        {{- fail (printf "%s is a switch, so it must be true or false." $where) }}
      {{- end }}
      {{- $value = has $word (list "true" "yes" "on") }}
    {{- else if and (kindIs "bool" $value) (eq $kind "on-off") }}
      {{- $value = ternary "on" "off" $value }}
    {{- else if and (kindIs "bool" $value) $value }}
      {{- fail (printf "%s takes a value, and is not a switch. If the value is a word such as yes, put quotes round it." $where) }}
    {{- end }}
    {{- if not $isTarget }}
      {{- $_ := set $flags $name $value }}
    {{- else if and (hasKey $checked.cluster $name) (ne (get $checked.cluster $name | toString) (toString $value)) }}
      {{- fail (printf "%s differs from the %s of another section. Give it once: it goes to the routers and to every worker." $where $name) }}
    {{- else }}
      {{- $_ := set $checked.cluster $name $value }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $checked }}
{{- end }}

{{/* Fails for a flag that its section does not take, and says where the flag belongs. */}}
{{- define "kvrelay.refuseFlag" -}}
{{- $name := .name }}{{ $advice := "`kvrelay serve --help` lists the flags." }}
{{- if eq $name "model" }}
  {{- $advice = "Set `model` at the top of the values." }}
{{- else if eq $name "data-parallel-size" }}
  {{- $advice = "Set prefill.replicas and decode.replicas." }}
{{- else if and (not .isRouter) (or (hasKey .known.router $name) (and .onRay (hasKey .known.serve $name))) }}
  {{- $advice = "Put it in router.flags." }}
{{- else if and .isRouter (hasKey .known.worker $name) }}
  {{- $advice = "Put it in workers.flags, prefill.flags or decode.flags." }}
{{- else if has $name (list "autoscale" "min-workers" "max-workers") }}
  {{- $advice = "Set autoscaling.enabled and the bounds beside it." }}
{{- else if get .known.vllm $name }}
  {{- $advice = printf "That is vLLM's spelling: %s." (get .known.vllm $name) }}
{{- else if regexMatch "^(prefill|decode)-" $name }}
  {{- $advice = "A flag for one role goes in prefill.flags or decode.flags, without the role in its name." }}
{{- else if hasKey .known.serve $name }}
  {{- $advice = "Only `kvrelay serve` has it: use mode=kuberay, and put it in router.flags." }}
{{- end }}
{{- fail (printf "%s is not a flag of the %s. %s" .where (.isRouter | ternary "router" "workers") $advice) }}
{{- end }}

{{/* A role's settings in either mode, as JSON. Takes a list of the root context and the role. */}}
{{- define "kvrelay.flags" -}}
{{- $ := first . }}{{ $role := last . }}{{ $own := get $.Values $role }}
{{- $given := include "kvrelay.checkedFlags" $ | fromJson }}{{ $flags := $given.cluster }}
{{- if eq $role "router" }}
  {{- $flags = merge $flags (dict "host" "0.0.0.0" "port" 8000) (pick $given.workers "context-length") }}
  {{- if include "kvrelay.tlsSecret" $ }}
    {{- $flags = merge $flags (dict "ssl-certfile" "/etc/kvrelay/tls/tls.crt" "ssl-keyfile" "/etc/kvrelay/tls/tls.key") }}
  {{- end }}
  {{- if $.Values.secrets.apiKeysSecret }}{{ $_ := set $flags "api-keys-file" "/etc/kvrelay/api-keys/api-keys.yaml" }}{{ end }}
  {{- if $.Values.secrets.workerApiKeySecret }}{{ $_ := set $flags "worker-api-key-file" "/etc/kvrelay/worker-api-key/key" }}{{ end }}
{{- else }}
  {{- $_ := set $flags "device" (ternary "cuda" "cpu" (gt (int $own.gpus) 0)) }}
  {{- if ($.Values.storageCache).existingClaim }}{{ $_ := set $flags "storage-cache" "/storage" }}{{ end }}
  {{- range $name, $value := $given.workers }}{{ $_ := set $flags $name $value }}{{ end }}
{{- end }}
{{- range $name, $value := get $given $role }}{{ $_ := set $flags $name $value }}{{ end }}
{{- /* `false` unsets a flag, also one that takes a value and that workers.flags has set. */}}
{{- range $name, $value := $flags }}{{ if and (kindIs "bool" $value) (not $value) }}{{ $_ := unset $flags $name }}{{ end }}{{ end }}
{{- $ranks := mul (get $flags "pp-size" | default 1) (get $flags "tp-size" | default 1) }}
{{- if and $own.gpus (ne (int $own.gpus) (int $ranks)) }}
  {{- fail (printf "%s.gpus is %v, but its pp-size times tp-size is %v" $role $own.gpus $ranks) }}
{{- end }}
{{- toJson $flags }}
{{- end }}

{{/* A role's command line in the roles mode. Takes a list of the root context and the role. */}}
{{- define "kvrelay.arguments" -}}
{{- $ := first . -}}
- {{ include "kvrelay.argument" $.Values.model }}
- --drain-timeout={{ $.Values.drainSeconds }}
{{- with $.Values.revision }}
- {{ include "kvrelay.argument" (print "--revision=" .) }}
{{- end }}
{{- range $name, $value := include "kvrelay.flags" . | fromJson }}
{{- if kindIs "bool" $value }}
- --{{ $name }}
{{- else }}
{{- range kindIs "slice" $value | ternary $value (list $value) }}
- {{ include "kvrelay.argument" (printf "--%s=%s" $name (kindIs "string" . | ternary . (toJson .))) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* The config file of `kvrelay serve` in the kuberay mode, as JSON. */}}
{{- define "kvrelay.serveConfig" -}}
{{- $config := dict "model" .Values.model "multi-node" true "routers" .Values.router.replicas "drain-timeout" .Values.drainSeconds }}
{{- with .Values.revision }}{{ $_ := set $config "revision" . }}{{ end }}
{{- $fewest := 0 }}{{ $most := 0 }}
{{- range $role := list "prefill" "decode" }}
  {{- $flags := include "kvrelay.flags" (list $ $role) | fromJson }}
  {{- if not (get $flags "trusted-network") }}
    {{- fail "The kuberay mode has no TLS for Ray, so the cluster secret and the API keys would cross the pod network unencrypted. Use mode=roles; or, if you trust that network with them and with the KV, set workers.flags.trusted-network=true." }}
  {{- end }}
  {{- range $name, $value := $flags }}
    {{- $_ := set $config (has $name (list "context-length" "ttft-target" "itl-target") | ternary $name (print $role "-" $name)) $value }}
  {{- end }}
  {{- $replicas := include "kvrelay.replicas" (list $ $role) | fromJson }}
  {{- $_ := set $config $role $replicas.start }}
  {{- $fewest = add $fewest $replicas.min }}{{ $most = add $most $replicas.max }}
{{- end }}
{{- if (.Values.autoscaling).enabled }}
  {{- $config = merge $config (dict "autoscale" true "min-workers" $fewest "max-workers" $most) }}
{{- end }}
{{- /* router.flags may hold any key of `kvrelay serve`, but a role's own flags come first. */}}
{{- range $name, $value := include "kvrelay.flags" (list . "router") | fromJson }}
  {{- if not (and (hasKey $config $name) (regexMatch "^(prefill|decode|context-length)" $name)) }}{{ $_ := set $config $name $value }}{{ end }}
{{- end }}
{{- toJson $config }}
{{- end }}
