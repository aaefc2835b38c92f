# The least that a policy needs is `tenant`. Everything else comes from the `standard` profile:
# all models, and a prompt cache of the tenant's own.
tenant: minimal

# Run `cachewall key`, give the tenant the first line, and paste the second here.
api_keys: []
