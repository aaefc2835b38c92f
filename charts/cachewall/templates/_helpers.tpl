{{- define "cachewall.name" -}}
{{- .Values.nameOverride | default .Chart.Name -}}
{{- end }}

{{/* Short enough for a suffix and a StatefulSet's revision hash. */}}
{{- define "cachewall.fullname" -}}
{{- $name := include "cachewall.name" . -}}
{{- $full := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) -}}
{{- $full = .Values.fullnameOverride | default $full -}}
{{- gt (len $full) 44 | ternary (printf "%s-%s" (trunc 37 $full | trimSuffix "-") (sha256sum $full | trunc 6)) $full -}}
{{- end }}

{{/* These two take a list of the root and a component. */}}
{{- define "cachewall.selector" -}}
app.kubernetes.io/name: {{ include "cachewall.name" (first .) | quote }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "cachewall.labels" -}}
{{ include "cachewall.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "cachewall.secretName" -}}
{{- .Values.existingSecret | default (include "cachewall.fullname" .) | quote -}}
{{- end }}

{{/* Takes a list of the root and an image's values. */}}
{{- define "cachewall.image" -}}
image: "{{ (last .).repository }}:{{ (last .).tag | default (first .).Chart.AppVersion }}"
imagePullPolicy: {{ (last .).pullPolicy }}
{{- end }}

{{- define "cachewall.hasRedis" -}}
{{- if or .Values.redis.enabled .Values.redis.url .Values.redis.existingUrlSecret.name }}true{{ end -}}
{{- end }}

{{/* Service links would set CACHEWALL_BACKEND_PORT, which the backend reads as an option. */}}
{{- define "cachewall.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  {{- range $key, $id := .Values.securityContext }}
  {{- with $id }}
  {{ $key }}: {{ int64 . }}
  {{- end }}
  {{- end }}
{{- end }}

{{- define "cachewall.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "cachewall.placement" -}}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "runtimeClassName" }}
{{- with get $ $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* For the small pods, which go where the gateway may. */}}
{{- define "cachewall.nodes" -}}
{{- include "cachewall.placement" (pick .Values "nodeSelector" "tolerations") -}}
{{- end }}

{{/* A list as a container's arguments. Helm reads every number as a float, and would write 1000000 as 1e+06. */}}
{{- define "cachewall.args" -}}
{{- $args := list -}}
{{- range . -}}
  {{- $args = append $args (kindIs "string" . | ternary . (toJson .)) -}}
{{- end -}}
{{- toJson $args -}}
{{- end }}

{{- define "cachewall.claim" -}}
accessModes: [ReadWriteOnce]
resources: {requests: {storage: {{ .size | quote }}}}
{{- with .storageClass }}
storageClassName: {{ . | quote }}
{{- end }}
{{- end }}

{{/* Takes a list of the root, a component and its replicas. Gives each pod's name and URL, as JSON. */}}
{{- define "cachewall.pods" -}}
{{- $service := printf "%s-%s" (include "cachewall.fullname" (first .)) (index . 1) -}}
{{- $pods := list -}}
{{- range until (int (last .)) -}}
  {{- $pod := printf "%s-%d" $service . -}}
  {{- $pods = append $pods (dict "name" $pod "url" (printf "http://%s.%s.%s.svc:8000/v1" $pod $service (first $).Release.Namespace)) -}}
{{- end -}}
{{- toJson $pods -}}
{{- end }}

{{/* The bundled backend's pods are listed by name, so that each is probed, routed to and quarantined by itself. */}}
{{- define "cachewall.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- if .Values.backend.enabled -}}
  {{- $urls := include "cachewall.pods" (list . "backend" .Values.backend.replicas) | fromJsonArray -}}
  {{- $upstream := dict "kind" "cachewall" "urls" $urls "api_key" (dict "file" "../secrets/backend-key") -}}
  {{- $model := dict "upstream" "backend" "name" .Values.backend.model -}}
  {{- $config = mergeOverwrite $config (dict "upstreams" (dict "backend" $upstream) "models" (dict .Values.backend.servedAs $model)) -}}
{{- end -}}
{{- $host := .Values.ipv6 | ternary "[::]" "0.0.0.0" -}}
{{- $own := dict
  "version" 1
  "listen" (printf "%s:8080" $host)
  "secret" (dict "file" "../secrets/secret")
  "policies" "../policies"
  "state" (empty (include "cachewall.hasRedis" .) | ternary "../state/embedded" (dict "env" "CACHEWALL_REDIS_URL"))
  "ledger" (dict "spool" "../state/spool")
  "admin" (dict "listen" (printf "%s:8081" $host) "token" (dict "file" "../secrets/admin-token"))
  "drain_seconds" (int .Values.drainSeconds)
-}}
{{- if (.Values.admin).readToken -}}
  {{- $_ := set $own.admin "read_token" (dict "file" "../secrets/read-token") -}}
{{- end -}}
{{- if (.Values.tls).secret -}}
  {{- $_ := set $own "tls" (dict "cert" "../tls/tls.crt" "key" "../tls/tls.key") -}}
{{- end -}}
{{- toYaml (mergeOverwrite $config $own) -}}
{{- end }}

{{/* The gateway's resources. A memory limit of `auto` follows from its budget, whose default is the gateway's own. */}}
{{- define "cachewall.resources" -}}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if eq (toString (get ($resources.limits | default dict) "memory")) "auto" }}
  {{- $config := .Values.config | default dict }}
  {{- $hold := $config.hold | default dict }}
  {{- $largest := max (int64 $config.max_body_bytes) (int64 $hold.request_bytes) }}
  {{- $budget := max 1073741824 (mul 32 $largest) }}
  {{- $budget = int64 ($config.memory | default dict).total_bytes | default $budget }}
  {{- $budget = add $budget (max 67108864 (int64 $hold.total_bytes | default 536870912)) }}
  {{- $_ := set $resources.limits "memory" (printf "%dMi" (mul .Values.workers (add (div $budget 1048576) 512))) }}
{{- end }}
{{- toJson $resources }}
{{- end }}
