{{- if .Values.audit.enabled }}
{{- $audit := .Values.audit }}
{{- $name := include "cachewall.fullname" . }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $name }}-audit
  labels: {{- include "cachewall.labels" (list . "audit") | nindent 4 }}
spec:
  schedule: {{ $audit.schedule | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      activeDeadlineSeconds: {{ int $audit.deadlineSeconds }}
      template:
        metadata:
          labels: {{- include "cachewall.selector" (list . "audit") | nindent 12 }}
        spec:
          {{- include "cachewall.pod" . | nindent 10 }}
          {{- include "cachewall.nodes" . | indent 10 }}
          restartPolicy: Never
          containers:
            - name: audit
              {{- include "cachewall.image" (list . $audit.image) | nindent 14 }}
              {{- include "cachewall.container" . | nindent 14 }}
              command: [cachewall]
              {{- $url := $audit.baseUrl | default (printf "http://%s:%d/v1" $name (int .Values.service.port)) }}
              {{- $own := list "--base-url" $url "--model" $audit.model "--budget-tokens" (int $audit.budgetTokens) "--yes" "--json" }}
              args: {{ concat (list "audit" $audit.check) $own $audit.args | include "cachewall.args" }}
              env:
                - name: API_KEY
                  valueFrom: {secretKeyRef: {name: {{ $audit.keysSecret | quote }}, key: api-key}}
                - name: OTHER_API_KEY
                  valueFrom: {secretKeyRef: {name: {{ $audit.keysSecret | quote }}, key: other-api-key, optional: true}}
              resources: {{ toJson $audit.resources }}
{{- end }}
