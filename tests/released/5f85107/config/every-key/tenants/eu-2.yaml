tenant: eu-2
profile: Strict
cache: {scope: request}
