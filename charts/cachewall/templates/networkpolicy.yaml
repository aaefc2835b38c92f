{{- /* For each component: who may reach it, and on which port. The KV channel chooses its own ports. */ -}}
{{- $allowed := dict }}
{{- if .Values.redis.enabled }}
  {{- $_ := set $allowed "redis" (dict "gateway" 6379) }}
{{- end }}
{{- if and .Values.backend.enabled (int .Values.backend.prefill.replicas) }}
  {{- $_ := set $allowed "backend" (dict "gateway" 8000 "prefill" nil) }}
  {{- $_ := set $allowed "prefill" (dict "backend" nil) }}
{{- else if .Values.backend.enabled }}
  {{- $_ := set $allowed "backend" (dict "gateway" 8000) }}
{{- end }}
{{- range $component, $peers := .Values.networkPolicy.enabled | ternary $allowed dict }}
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
    {{- range $peer, $port := $peers }}
    - from:
        - podSelector:
            matchLabels: {{- include "cachewall.selector" (list $ $peer) | nindent 14 }}
      {{- with $port }}
      ports:
        - port: {{ . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- with (.Values.admin).allowFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "cachewall.fullname" $ }}-admin
  labels: {{- include "cachewall.labels" (list $ "admin") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "cachewall.selector" (list $ "gateway") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: http
    - from: {{ toJson . }}
      ports:
        - port: admin
{{- end }}
