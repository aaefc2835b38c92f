{{- $name := include "cachewall.fullname" . }}
{{- $redis := include "cachewall.hasRedis" . }}
{{- $scheme := empty (.Values.tls).secret | ternary "" ", scheme: HTTPS" }}
{{- $persistent := and .Values.persistence.enabled (not $redis) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "cachewall.labels" (list . "gateway") | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- if and $persistent (not .Values.persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels: {{- include "cachewall.labels" (list . "gateway") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec: {{- include "cachewall.claim" .Values.persistence | nindent 2 }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "cachewall.labels" (list . "gateway") | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicaCount }}
  {{- end }}
  strategy:
    {{- /* Without Redis, a second pod might wait for ever for the first one's volume. */}}
    rollingUpdate: {{ $persistent | ternary "{maxSurge: 0, maxUnavailable: 1}" "{maxSurge: 1, maxUnavailable: 0}" }}
  progressDeadlineSeconds: {{ add .Values.drainSeconds 600 }}
  selector:
    matchLabels: {{- include "cachewall.selector" (list . "gateway") | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml (merge (include "cachewall.labels" (list . "gateway") | fromYaml) .Values.podLabels) | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "cachewall.pod" . | nindent 6 }}
      {{- include "cachewall.placement" .Values | indent 6 }}
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.drainSeconds 20 }}
      containers:
        - name: gateway
          {{- include "cachewall.image" (list . .Values.image) | nindent 10 }}
          {{- include "cachewall.container" . | nindent 10 }}
          command: [cachewall]
          args: [serve, -c, /cachewall/config/cachewall.yaml, --workers, "{{ int .Values.workers }}", --log-level, {{ .Values.logLevel }}]
          env:
            {{- if .Values.redis.enabled }}
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ include "cachewall.secretName" . }}, key: redis-password}}
            - {name: CACHEWALL_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@{{ $name }}-redis:6379"}
            {{- else if .Values.redis.url }}
            - {name: CACHEWALL_REDIS_URL, value: {{ .Values.redis.url | quote }}}
            {{- else if $redis }}
            - name: CACHEWALL_REDIS_URL
              valueFrom: {secretKeyRef: {{ toJson .Values.redis.existingUrlSecret }}}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          envFrom: {{ toJson .Values.envFrom }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
          startupProbe: {httpGet: {path: /healthz, port: http{{ $scheme }}}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /healthz, port: admin{{ $scheme }}}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: http{{ $scheme }}}, periodSeconds: 5, timeoutSeconds: 3}
          {{- if int .Values.preStopSeconds }}
          lifecycle: {preStop: {sleep: {seconds: {{ int .Values.preStopSeconds }}}}}
          {{- end }}
          resources: {{ include "cachewall.resources" . }}
          {{- /* No subPath, which would never see an update. */}}
          volumeMounts:
            - {name: config, mountPath: /cachewall/config, readOnly: true}
            - {name: policies, mountPath: /cachewall/policies, readOnly: true}
            - {name: secrets, mountPath: /cachewall/secrets, readOnly: true}
            - {name: state, mountPath: /cachewall/state}
            - {name: scratch, mountPath: /tmp}
            {{- if (.Values.tls).secret }}
            - {name: tls, mountPath: /cachewall/tls, readOnly: true}
            {{- end }}
            {{- if .Values.serviceAccount.tokenAudience }}
            - {name: identity, mountPath: /cachewall/identity, readOnly: true}
            {{- end }}
            {{- range $index, $secret := .Values.secretMounts }}
            - {name: keys-{{ $index }}, mountPath: "/cachewall/keys/{{ $secret }}", readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - name: policies
          projected:
            sources:
              {{- range prepend .Values.existingTenantConfigMaps (printf "%s-tenants" $name) }}
              - configMap: {name: {{ . | quote }}}
              {{- end }}
        - {name: secrets, secret: {secretName: {{ include "cachewall.secretName" . }}}}
        - {name: scratch, emptyDir: {}}
        {{- with (.Values.tls).secret }}
        - {name: tls, secret: {secretName: {{ . | quote }}}}
        {{- end }}
        {{- with .Values.serviceAccount.tokenAudience }}
        - {name: identity, projected: {sources: [{serviceAccountToken: {audience: {{ . | quote }}, path: token}}]}}
        {{- end }}
        - name: state
          {{- if $persistent }}
          persistentVolumeClaim: {claimName: {{ .Values.persistence.existingClaim | default $name | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- range $index, $secret := .Values.secretMounts }}
        - {name: keys-{{ $index }}, secret: {secretName: {{ $secret | quote }}}}
        {{- end }}
