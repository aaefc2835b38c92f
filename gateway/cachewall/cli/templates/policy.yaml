version: 1
tenant: $tenant
profile: $profile
api_keys:                # hashes, never keys; `cachewall key` makes another
  - $hash
# models: [chat]         # default: all
# cache:
#   scope: tenant        # who shares a prompt cache: tenant, user, group or request
