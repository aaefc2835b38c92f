version: 1
listen: 127.0.0.1:9080
secret: {file: secrets/gateway.secret}
previous_secrets: [{env: FAKE_PREVIOUS_SECRET}]
policies: tenants/
state: {file: secrets/redis.url}
ledger: {spool: waiting/, keep_requests_days: 30, keep_requests: 1e6}
admin:
  listen: "[::1]:9081"
  token: {file: secrets/admin.token}
webhook:
  url: https://hooks.example.invalid/incidents?team=llm
  secret: {file: secrets/webhook.secret}
hold: {request_bytes: 1_000_000, total_bytes: 64_000_000, tenant_percent: 10}
max_body_bytes: 2000000
drain_seconds: 45
heartbeat_seconds: 7.5

upstreams:
  pool:
    kind: sglang
    urls:
      - http://pool-0.example.invalid:8000/v1
      - url: http://router.example.invalid:8000/v1
        name: router
        workers: [http://prefill.example.invalid:8000, http://decode.example.invalid:8000]
    discover: dns
    api_key: {file: secrets/pool.key}
    allow_fields: [top_n_sigma]
    remote_media: yes
    probe_tokens_per_day: 250000
    timeouts: {connect_seconds: 2, first_byte_seconds: 90, idle_seconds: 30, total_seconds: 900}
    retries: 1
  cloud:
    kind: azure
    urls: https://cloud.example.invalid/openai
    entra: true
    api_version: 2024-10-21

models:
  chat:
    upstream: pool
    name: example/model-8b
    context_tokens: 32768
    fallbacks: [large]
    prices: {input: 0.15, output: 0.60, cache_read: 0.015, cache_write: 0.1875, cache_write_long: 0.3}
    tokenizer: tokenizer.json
    deadlines:
      - {tokens: 1000, seconds: 0.25}
      - {tokens: 32000, seconds: 4}
  large:
    upstream: cloud

issuers:
  - issuer: https://id.example.invalid
    audience: [cachewall, gateway]
    tenants: [acme, eu-*]
    tenant_claim: [org, id]
    jwks_url: https://id.example.invalid/keys?v=2
    algorithms: [ES256, rs256]
    leeway_seconds: 5

profiles:
  gold:
    profile: strict
    models: [chat, large]
    cache: {scope: group, group: partners, partition: auto, signals: show}
    timing: auto
    canaries: scan
    redact: {detect: [secrets, emails], patterns: ["GOLD-[0-9]{4}"], action: refuse}
    limits:
      requests_per_minute: 600
      tokens_per_minute: 1e6
      tokens_per_day: 50_000_000
      tokens_per_month: 1e9
      concurrency: 64
      max_prompt_tokens: 30000
