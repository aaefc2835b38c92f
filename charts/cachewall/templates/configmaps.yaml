apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "cachewall.fullname" . }}
  labels: {{- include "cachewall.labels" (list . "gateway") | nindent 4 }}
data:
  cachewall.yaml: | {{- include "cachewall.config" . | nindent 4 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "cachewall.fullname" . }}-tenants
  labels: {{- include "cachewall.labels" (list . "gateway") | nindent 4 }}
data:
  {{- range $tenant, $policy := .Values.tenants }}
  {{- /* A key may hold fewer characters than a tenant's name. */}}
  {{- $file := regexMatch "^[A-Za-z0-9][A-Za-z0-9_.-]*$" $tenant | ternary $tenant (sha256sum $tenant | trunc 16) }}
  {{ printf "%s.yaml" $file | quote }}: | {{- toYaml (set (deepCopy ($policy | default dict)) "tenant" $tenant) | nindent 4 }}
  {{- end }}
