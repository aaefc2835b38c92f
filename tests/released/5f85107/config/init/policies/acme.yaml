version: 1
tenant: acme
profile: standard
api_keys:                # hashes, never keys; `cachewall key` makes another
  - sha256:cc0fcaad30e6dd035942589b4e4aadf6f4628dfe77b72783bd72fcf16eb3bcf6
# models: [chat]         # default: all
# cache:
#   scope: tenant        # who shares a prompt cache: tenant, user, group or request
