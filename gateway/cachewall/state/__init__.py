"""What outlives a request: limits, the usage ledger, probe results and incidents, kept in SQLite or in Redis."""
