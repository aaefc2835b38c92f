{{- if .Values.serviceMonitor.enabled }}
{{- $name := include "cachewall.fullname" . }}
{{- $labels := merge (include "cachewall.labels" (list . "admin") | fromYaml) .Values.serviceMonitor.labels }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "cachewall.selector" (list . "admin") | nindent 6 }}
  endpoints:
    - port: admin
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if (.Values.tls).secret }}
      scheme: https
      tlsConfig:
        serverName: {{ (.Values.tls).serverName | quote }}
        ca: {secret: {name: {{ (.Values.tls).secret | quote }}, key: ca.crt, optional: true}}
      {{- end }}
      authorization:
        credentials: {name: {{ include "cachewall.secretName" . }}, key: admin-token}
{{- if .Values.serviceMonitor.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "alerts.yaml" | replace "OWN" (printf "namespace=%q, job=\"%s-admin\"" .Release.Namespace $name) | nindent 2 }}
{{- end }}
{{- end }}
