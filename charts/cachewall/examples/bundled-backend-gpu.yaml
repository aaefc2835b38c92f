# The bundled backend on two GPUs, behind one gateway with its state on a volume.
image:
  repository: registry.example.com/cachewall   # where you pushed it
backend:
  enabled: true
  image:
    repository: registry.example.com/cachewall-backend
  model: Qwen/Qwen2.5-7B-Instruct
  replicas: 2
tenants:
  acme:
    api_keys: []   # the sha256: lines from `cachewall key`
    canaries: off
