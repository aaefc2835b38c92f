"""What outlives a request: limits, the ledger and shared documents, in SQLite or in Redis."""
