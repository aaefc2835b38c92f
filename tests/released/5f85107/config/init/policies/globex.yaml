version: 1
tenant: globex
profile: strict
api_keys:                # hashes, never keys; `cachewall key` makes another
  - sha256:90aaf0a8dd66c7cabd9f4b02bce90e4065c07f26ed034c0df9a483bf047cff38
# models: [chat]         # default: all
# cache:
#   scope: tenant        # who shares a prompt cache: tenant, user, group or request
