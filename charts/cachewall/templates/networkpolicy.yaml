{{- range $component, $port := dict "backend" 8000 "redis" 6379 }}
{{- if and $.Values.networkPolicy.enabled (get $.Values $component).enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "cachewall.fullname" $ }}-{{ $component }}
  labels: {{- include "cachewall.labels" (list $ $component) | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "cachewall.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "cachewall.selector" (list $ "gateway") | nindent 14 }}
      ports:
        - port: {{ $port }}
{{- end }}
{{- end }}
