apiVersion: v1
kind: Service
metadata:
  name: {{ include "cachewall.fullname" . }}
  labels: {{- include "cachewall.labels" (list . "gateway") | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "cachewall.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
---
{{- /* A Service of its own, so that a load balancer for tenants never carries it. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "cachewall.fullname" . }}-admin
  labels: {{- include "cachewall.labels" (list . "admin") | nindent 4 }}
spec:
  publishNotReadyAddresses: true
  selector: {{- include "cachewall.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: admin, port: 8081, targetPort: admin}
