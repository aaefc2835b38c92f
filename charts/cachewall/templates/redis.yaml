{{- if .Values.redis.enabled }}
{{- $name := printf "%s-redis" (include "cachewall.fullname" .) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "cachewall.labels" (list . "redis") | nindent 4 }}
spec:
  selector: {{- include "cachewall.selector" (list . "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "cachewall.labels" (list . "redis") | nindent 4 }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- include "cachewall.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cachewall.selector" (list . "redis") | nindent 8 }}
    spec:
      {{- include "cachewall.pod" . | nindent 6 }}
      {{- include "cachewall.nodes" . | indent 6 }}
      containers:
        - name: redis
          image: {{ .Values.redis.image | quote }}
          {{- include "cachewall.container" . | nindent 10 }}
          command: [redis-server]
          args: [--dir, /data, --appendonly, "yes", --requirepass, $(REDIS_PASSWORD)]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ include "cachewall.secretName" . }}, key: redis-password}}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe: {tcpSocket: {port: redis}, periodSeconds: 2}
          resources: {{ toJson .Values.redis.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec: {{- include "cachewall.claim" .Values.redis | nindent 8 }}
{{- end }}
