# In front of your own vLLM pods, behind a headless Service and started with --enable-prompt-tokens-details. First:
#   kubectl create secret generic redis --from-literal=url=rediss://gateway:PASSWORD@redis.example.com:6379
image:
  repository: registry.example.com/cachewall   # where you pushed it
autoscaling:
  enabled: true
redis:
  existingUrlSecret: {name: redis}
serviceMonitor:
  enabled: true   # needs the Prometheus Operator
config:
  upstreams:
    pool:
      kind: vllm
      urls: [http://vllm-headless:8000/v1]
      discover: dns
  models:
    chat: {upstream: pool, name: meta-llama/Llama-3.1-8B-Instruct}
tenants:
  acme:
    api_keys: []   # the sha256: lines from `cachewall key`
    cache: {signals: show}
    limits: {tokens_per_month: 2000000000}
