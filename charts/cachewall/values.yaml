# values.schema.json is generated from this file and the gateway's own schema: `python -m charts.schema`.

nameOverride: ""
fullnameOverride: ""

image:
  repository: ""          # required: no image is published, so build and push images/gateway.Dockerfile
  tag: ""                 # default: the chart's appVersion. Give each build its own: a node does not pull a tag again
  pullPolicy: IfNotPresent
imagePullSecrets: []

# cachewall.yaml, less what the chart sets itself: listen, tls, secret, policies, state, admin and drain_seconds.
config:
  upstreams: {}
  models: {}

# Policies, by tenant. A change reaches running pods without a restart, as soon as the kubelet has synced it.
# Tenants that are added with the admin API or `cachewall tenant` live in the store, and need no entry here.
tenants: {}
# ConfigMaps of your own, with a policy file under each key. One holds 1 MiB, or some thousands of tenants.
existingTenantConfigMaps: []

# A Secret of your own with the keys `secret` and `admin-token`, and `backend-key` and `redis-password` for the bundled
# backend and Redis. Without one the chart makes it, and keeps it through upgrades and after an uninstall. Tools that
# only render the chart, such as Argo CD, would make it anew each time, so they need this.
# The admin token should have 16 characters or more; one under 12 closes the console and /metrics.
# The Redis password goes into a URL, so it may have only letters and digits, and no newline.
existingSecret: ""
# More Secrets, each mounted whole. In `config` and `tenants`, key KEY of Secret NAME is {file: ../keys/NAME/KEY}.
secretMounts: []
env: []
envFrom: []

replicaCount: 1           # more than one needs Redis
workers: 1                # processes in a pod; more than one needs Redis
logLevel: info
ipv6: false               # listen on IPv6 instead, for a cluster that has no IPv4
drainSeconds: 300         # how long a stopping pod lets open streams finish
preStopSeconds: 10        # how long before that it still takes new ones, while load balancers catch up
resources:
  requests: {cpu: 500m, memory: 256Mi}
  limits: {memory: auto}  # auto: for each worker, config's memory.total_bytes and hold.total_bytes, and 512Mi more: 2048Mi
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
securityContext:          # of every pod; null leaves an id to the platform, as OpenShift needs
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
serviceAccount:
  annotations: {}         # for workload identity on EKS, GKE or AKS
  tokenAudience: ""       # for it elsewhere: mounts a token for this audience at /cachewall/identity/token

tls:
  secret: ""              # a Secret of the type kubernetes.io/tls. With it, the tenants' port and the admin port serve HTTPS
  serverName: ""          # a name in its certificate, by which the ServiceMonitor checks it

persistence:              # of the embedded state. With Redis it is not used
  enabled: true
  size: 2Gi
  storageClass: ""
  existingClaim: ""

service:
  type: ClusterIP
  port: 8080
  annotations: {}

admin:                    # the console, the metrics and the API for tenants. No Ingress or load balancer ever carries it
  allowFrom: []           # NetworkPolicy peers, such as your sign-up service and Prometheus. With any, no other pod reaches it
  readToken: false        # makes the Secret's `read-token` a second token, which shows everything and changes nothing

ingress:                  # for the tenants' port only. Its annotations set ingress-nginx up for streams
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: 32m

autoscaling:              # needs Redis
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  targetCPUUtilizationPercentage: 60

podDisruptionBudget:      # made only for more than one replica
  enabled: true
  maxUnavailable: 1

serviceMonitor:           # needs the Prometheus Operator
  enabled: false
  interval: 30s
  labels: {}
  alerts: true

dashboard:                # dashboard.json in a ConfigMap, where the sidecar of Grafana's chart finds it by its labels
  enabled: false
  labels: {grafana_dashboard: "1"}

networkPolicy:            # lets only the gateway reach the bundled backend and Redis, and only decode pods the prefill pods
  enabled: true

redis:                    # choose at most one of the three
  enabled: false          # a single Redis with an append-only file
  url: ""                 # an existing one, with no password in the URL; also redis+sentinel:// or redis+cluster://
  existingUrlSecret:      # or its URL from a Secret
    name: ""
    key: url
  image: docker.io/library/redis:7.4-alpine
  size: 2Gi
  storageClass: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

backend:                  # the bundled inference server, as the upstream `backend`
  enabled: false
  image:
    repository: ""        # required: build and push images/backend.Dockerfile
    tag: ""
    pullPolicy: IfNotPresent
  model: ""               # a Hugging Face id, or a folder under /cache
  servedAs: chat          # the model's name for tenants; `config.models` may add to its entry
  replicas: 1
  prefill:
    replicas: 0           # with any, those pods prefill and `replicas` decode; they share the other values here
    args: []              # more options for them alone
  gpus: 1                 # 0 runs on the CPU
  args: []                # more options of `cachewall backend`
  env: []                 # such as HF_TOKEN
  resources:
    requests: {cpu: "2", memory: 8Gi}
  cache:                  # the model and compiled kernels: a volume for each pod, unless an existing claim is named
    size: 100Gi
    storageClass: ""
    existingClaim: ""
  runtimeClassName: ""    # such as nvidia, where that is not the default
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}

audit:                    # a CronJob that runs `cachewall audit`, logs its JSON, and fails unless there is no evidence
  enabled: false
  image:
    repository: ""        # required: images/gateway.Dockerfile, built with --build-arg EXTRAS=audit
    tag: ""
    pullPolicy: IfNotPresent
  schedule: "17 3 * * 0"
  check: timing           # `all`, `canary` and `boundary` can trip an unpatched engine
  baseUrl: ""             # default: this gateway
  model: ""
  keysSecret: ""          # a Secret with `api-key` and `other-api-key`: those of two tenants kept for this
  budgetTokens: 5000000
  deadlineSeconds: 14400
  args: []                # more options of `cachewall audit`
  resources:
    requests: {cpu: 250m, memory: 256Mi}
