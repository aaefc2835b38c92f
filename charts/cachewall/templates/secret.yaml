{{- if not .Values.existingSecret }}
{{- $before := (lookup "v1" "Secret" .Release.Namespace (include "cachewall.fullname" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "cachewall.fullname" . }}
  labels: {{- include "cachewall.labels" (list . "gateway") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  {{- range list "secret" "admin-token" "read-token" "backend-key" "redis-password" }}
  {{ . }}: {{ get $before . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
