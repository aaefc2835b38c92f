# Every key, at the value of the `standard` profile. docs/policies.md explains them.
version: 1
tenant: every-key
profile: standard              # standard, strict, observe, or one from `profiles` in cachewall.yaml
enabled: true                  # false: every request gets 403
api_keys: []                   # "sha256:..." lines from `cachewall key`, or {hash, name, expires}
# models: [chat]               # default: all

cache:
  scope: tenant                # who shares a prompt cache: tenant, user, group or request
  group: null                  # the group's name, with `scope: group`
  partition: auto              # none: no partition at all
  signals: hide                # show: true cache counts, while the partition is proven
  public: share                # private: no use of the models' public prefixes

timing: auto                   # auto, always or off
canaries: plant                # plant, scan or off

redact:
  detect: []                   # any of secrets, cards, emails
  patterns: []                 # RE2 expressions
  action: replace              # or refuse

limits:
  requests_per_minute: unlimited
  tokens_per_minute: unlimited
  tokens_per_day: unlimited    # by the calendar, in UTC
  tokens_per_month: unlimited
  cost_per_day: unlimited      # in the currency of the models' prices
  cost_per_month: unlimited
  concurrency: 256
  max_prompt_tokens: unlimited

storage:                       # for files and batches
  files: 1000
  bytes: 10737418240
  days: 30
  open_batches: 20
  queued_tokens: 100000000

# credentials:                 # the tenant's own account at an upstream
#   pool:
#     api_key: {env: ACME_POOL_KEY}
#     dedicated: false
