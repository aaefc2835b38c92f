{{- if .Values.ingress.enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "cachewall.fullname" . }}
  labels: {{- include "cachewall.labels" (list . "gateway") | nindent 4 }}
  {{- $protocol := empty (.Values.tls).secret | ternary (dict) (dict "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS") }}
  annotations: {{ toJson (merge (dict) .Values.ingress.annotations $protocol) }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - {hosts: [{{ $.Values.ingress.host | quote }}], secretName: {{ . | quote }}}
  {{- end }}
  rules:
    - host: {{ .Values.ingress.host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ include "cachewall.fullname" . }}, port: {name: http}}}
{{- end }}
