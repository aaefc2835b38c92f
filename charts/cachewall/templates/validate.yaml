{{- /* Values that cannot work fail here, with the reason. */ -}}
{{- /* `helm upgrade --reuse-values` leaves out the sections that an older chart lacked, hence `(.Values.tls).secret`. */ -}}
{{- $redis := .Values.redis }}
{{- $config := include "cachewall.config" . | fromYaml }}
{{- if not .Values.image.repository }}
  {{- fail "image.repository is required: no image is published, so build and push images/gateway.Dockerfile" }}
{{- end }}
{{- if and .Values.backend.enabled (not (and .Values.backend.image.repository .Values.backend.model (int .Values.backend.replicas))) }}
  {{- fail "backend.enabled needs backend.model, one or more backend.replicas, and backend.image.repository, built from images/backend.Dockerfile" }}
{{- end }}
{{- if and (not (include "cachewall.hasRedis" .)) (or (gt (int .Values.replicaCount) 1) (gt (int .Values.workers) 1) .Values.autoscaling.enabled) }}
  {{- fail "several replicas or workers need Redis, to share limits, proofs and quarantines: set redis.enabled, redis.url or redis.existingUrlSecret" }}
{{- end }}
{{- if gt (len (compact (list $redis.enabled $redis.url $redis.existingUrlSecret.name))) 1 }}
  {{- fail "choose one of redis.enabled, redis.url and redis.existingUrlSecret" }}
{{- end }}
{{- if or (contains "@" $redis.url) (contains "password=" $redis.url) }}
  {{- fail "redis.url holds a password: put the URL in a Secret, and name it in redis.existingUrlSecret" }}
{{- end }}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) }}
  {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
  {{- fail "ingress.enabled needs ingress.host" }}
{{- end }}
{{- if and .Values.audit.enabled (not (and .Values.audit.image.repository .Values.audit.model .Values.audit.keysSecret)) }}
  {{- fail "audit.enabled needs audit.model, audit.keysSecret, and audit.image.repository, built with --build-arg EXTRAS=audit" }}
{{- end }}
{{- if not $config.models }}
  {{- fail "there is no model to serve: set config.upstreams and config.models, or backend.enabled" }}
{{- end }}
{{- range $name, $upstream := $config.upstreams }}
  {{- if not (and $upstream.kind $upstream.urls) }}
    {{- fail (printf "config.upstreams.%s needs kind and urls" $name) }}
  {{- end }}
{{- end }}
{{- range $name, $model := $config.models }}
  {{- if not (hasKey $config.upstreams (toString $model.upstream)) }}
    {{- fail (printf "config.models.%s names the upstream %v, which config.upstreams does not have" $name $model.upstream) }}
  {{- end }}
{{- end }}
{{- range $tenant, $policy := .Values.tenants }}
  {{- $models := get ($policy | default dict) "models" | default list }}
  {{- range kindIs "slice" $models | ternary $models (list $models) }}
    {{- if not (hasKey $config.models (toString .)) }}
      {{- fail (printf "tenants.%s names the model %v, which config.models does not have" $tenant .) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $tenant, $policy := .Values.tenants }}
  {{- $keys := get ($policy | default dict) "api_keys" | default list }}
  {{- range kindIs "slice" $keys | ternary $keys (list $keys) }}
    {{- $hash := . }}
    {{- if kindIs "map" . }}{{ $hash = .hash }}{{ end }}
    {{- if not (regexMatch "(?i)^sha256:[0-9a-f]{64}$" (toString $hash)) }}
      {{- fail (printf "tenants.%s.api_keys takes the sha256: lines of `cachewall key`, never a key itself" $tenant) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $tenant, $policy := .Values.tenants }}
  {{- $limits := get ($policy | default dict) "limits" | default dict }}
  {{- $models := get ($policy | default dict) "models" | default list }}
  {{- $budgets := without (list (toString $limits.cost_per_day) (toString $limits.cost_per_month)) "<nil>" "unlimited" "none" }}
  {{- if and $budgets (not (or $models $policy.profile)) }}{{ $models = keys $config.models }}{{ end }}
  {{- range kindIs "slice" $models | ternary $models (list $models) }}
    {{- if and $budgets (not (get $config.models (toString .)).prices) }}
      {{- fail (printf "tenants.%s has a limit on cost, and the model %v has no prices" $tenant .) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and (.Values.admin).allowFrom (not .Values.networkPolicy.enabled) }}
  {{- fail "admin.allowFrom needs networkPolicy.enabled" }}
{{- end }}
{{- range regexFindAll "[.][.]/keys/[^/]+" (toYaml (list $config .Values.tenants)) -1 }}
  {{- if not (has (base .) $.Values.secretMounts) }}
    {{- fail (printf "a file is read from the Secret %s, which secretMounts does not name" (base .)) }}
  {{- end }}
{{- end }}
{{- if and .Values.audit.enabled (not .Values.audit.baseUrl) (not (hasKey $config.models .Values.audit.model)) }}
  {{- fail (printf "audit.model is %s, which this gateway does not serve" .Values.audit.model) }}
{{- end }}
{{- if and (.Values.tls).secret .Values.serviceMonitor.enabled (not (.Values.tls).serverName) }}
  {{- fail "tls.secret with serviceMonitor.enabled needs tls.serverName, a name in the certificate" }}
{{- end }}
{{- if and (.Values.tls).secret .Values.audit.enabled (not .Values.audit.baseUrl) }}
  {{- fail "tls.secret with audit.enabled needs audit.baseUrl, with a name in the certificate" }}
{{- end }}
