# The gateway's configuration. Relative paths start from this file.
# After a change, `cachewall check` validates it and shows each tenant's walls.
version: 1
listen: 127.0.0.1:8080
secret: {file: secrets/gateway.secret}   # every salt derives from it; the same on every replica
policies: policies/                      # one file per tenant
# admin: {token: {file: secrets/admin.token}}   # the console and metrics, which `cachewall up` opens anyway

upstreams:
  local:                                 # the bundled backend, which `cachewall up` starts
    kind: cachewall
    urls: [http://127.0.0.1:8000/v1]
    api_key: {file: secrets/backend.secret}
  # pool:
  #   kind: vllm
  #   urls: [http://vllm-0:8000/v1, http://vllm-1:8000/v1]
  #   api_key: {env: POOL_KEY}

models:
  chat:                                  # the name that tenants ask for
    upstream: local
    name: HuggingFaceTB/SmolLM2-135M-Instruct   # a Hugging Face id or a folder
  embed:                                 # for /v1/embeddings; the same backend serves it
    upstream: local
    name: sentence-transformers/all-MiniLM-L6-v2
    dialects: [embeddings]
