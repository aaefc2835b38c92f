{{- if (.Values.dashboard).enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "cachewall.fullname" . }}-dashboard
  labels: {{ merge (include "cachewall.labels" (list . "dashboard") | fromYaml) ((.Values.dashboard).labels | default dict) | toJson }}
data:
  cachewall.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
