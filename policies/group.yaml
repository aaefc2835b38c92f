# Tenants that name the same group trust each other, and share one prompt cache.
tenant: research-eu
cache:
  scope: group
  group: research
