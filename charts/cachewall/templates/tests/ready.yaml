apiVersion: v1
kind: Pod
metadata:
  name: {{ include "cachewall.fullname" . }}-test
  labels: {{- include "cachewall.labels" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "cachewall.pod" . | nindent 2 }}
  {{- include "cachewall.nodes" . | indent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "cachewall.image" (list . .Values.image) | nindent 6 }}
      {{- include "cachewall.container" . | nindent 6 }}
      command:
        - python
        - -c
        - |
          import http.client, ssl, sys
          for path, expected in (("/readyz", 200), ("/v1/models", 401), ("/metrics", 404)):
              {{- if (.Values.tls).secret }}
              # It sends no secret, and the certificate need not have the Service's name.
              connection = http.client.HTTPSConnection(sys.argv[1], timeout=10, context=ssl._create_unverified_context())
              {{- else }}
              connection = http.client.HTTPConnection(sys.argv[1], timeout=10)
              {{- end }}
              connection.request("GET", path)
              print(path, status := connection.getresponse().status)
              if status != expected:
                  sys.exit(f"expected {expected}")
      args: ["{{ include "cachewall.fullname" . }}:{{ int .Values.service.port }}"]
