# In front of Azure and Anthropic. First:
#   kubectl create secret generic providers --from-file=azure=azure.key --from-file=anthropic=anthropic.key
# Probes may spend 1,500,000 tokens a day for each model. An upstream's probe_tokens_per_day sets another bound.
image:
  repository: registry.example.com/cachewall   # where you pushed it
replicaCount: 2
redis:
  enabled: true
secretMounts: [providers]
ingress:
  enabled: true
  host: llm.example.com
  tlsSecret: llm-tls
config:
  upstreams:
    azure:
      kind: azure
      urls: [https://example.openai.azure.com]
      api_key: {file: ../keys/providers/azure}
    anthropic:
      kind: anthropic
      urls: [https://api.anthropic.com]
      api_key: {file: ../keys/providers/anthropic}
  models:
    chat: {upstream: azure, name: my-deployment, context_tokens: 128000}
    claude: {upstream: anthropic, name: claude-sonnet-4-6, context_tokens: 200000}
tenants:
  acme:
    api_keys: []   # the sha256: lines from `cachewall key`
    limits: {tokens_per_minute: 1000000}
  globex:
    api_keys: []
    profile: strict
