# A tenant whose own users distrust each other: each gets a prompt cache of their own.
# A request that names no user is refused.
tenant: helpdesk
profile: strict
cache:
  scope: user
