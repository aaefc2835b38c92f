version: 1
tenant: acme
profile: gold
api_keys:
  - sha256:aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa
  - sha256:BBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBB
models: chat
cache: {scope: user, group: null, partition: none, signals: hide}
timing: off
canaries: off
redact: {detect: cards, patterns: ["ACME-[0-9]{6}"], action: replace}
limits:
  requests_per_minute: 60
  tokens_per_minute: unlimited
  tokens_per_day: 1000000
  tokens_per_month: null
  concurrency: 8
  max_prompt_tokens: 16000
credentials:
  pool:
    api_key: {file: ../secrets/acme-pool.key}
    urls:
      - url: http://acme.example.invalid:8000/v1
        name: acme
        workers: http://acme-worker.example.invalid:8000
    dedicated: true
