{{- if .Values.backend.enabled }}
{{- $backend := .Values.backend }}
{{- $gpus := gt (int $backend.gpus) 0 | ternary (dict "limits" (dict "nvidia.com/gpu" (int $backend.gpus))) dict }}
{{- $roles := dict "backend" list }}
{{- if int $backend.prefill.replicas }}
  {{- $decode := list "--role" "decode" }}
  {{- range include "cachewall.pods" (list . "prefill" $backend.prefill.replicas) | fromJsonArray }}
    {{- $decode = concat $decode (list "--prefill" .url) }}
  {{- end }}
  {{- $roles = dict "backend" $decode "prefill" (concat (list "--role" "prefill") $backend.prefill.args) }}
{{- end }}
{{- range $component, $role := $roles }}
{{- with $ }}
{{- $name := printf "%s-%s" (include "cachewall.fullname" .) $component }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "cachewall.labels" (list . $component) | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "cachewall.selector" (list . $component) | nindent 4 }}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "cachewall.labels" (list . $component) | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ eq $component "prefill" | ternary $backend.prefill.replicas $backend.replicas | int }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "cachewall.selector" (list . $component) | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cachewall.selector" (list . $component) | nindent 8 }}
    spec:
      {{- include "cachewall.pod" . | nindent 6 }}
      {{- include "cachewall.placement" $backend | indent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 40 }}
      containers:
        - name: backend
          {{- include "cachewall.image" (list . $backend.image) | nindent 10 }}
          {{- include "cachewall.container" . | nindent 10 }}
          command: [cachewall]
          {{- $own := list "--host" (.Values.ipv6 | ternary "::" "0.0.0.0") "--device" (empty $gpus | ternary "cpu" "cuda") "--drain-seconds" (int .Values.drainSeconds) }}
          args: {{ concat (list "backend" "--model" $backend.model) $own $backend.args $role | include "cachewall.args" }}
          env:
            - name: CACHEWALL_BACKEND_API_KEY
              valueFrom: {secretKeyRef: {name: {{ include "cachewall.secretName" . }}, key: backend-key}}
            {{- if $role }}
            - name: CACHEWALL_BACKEND_TRANSFER_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- end }}
            - {name: HOME, value: /cache}
            - {name: NUMBA_CACHE_DIR, value: /cache/numba}
            {{- range $backend.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          livenessProbe: {httpGet: {path: /healthz, port: http}, initialDelaySeconds: 60, timeoutSeconds: 10, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          resources: {{ mergeOverwrite (deepCopy $backend.resources) $gpus | toJson }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  {{- if $backend.cache.existingClaim }}
        - {name: cache, persistentVolumeClaim: {claimName: {{ $backend.cache.existingClaim | quote }}}}
  {{- else }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: cache}
      spec: {{- include "cachewall.claim" $backend.cache | nindent 8 }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
