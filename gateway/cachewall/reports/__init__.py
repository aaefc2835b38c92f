"""What the commands and the admin API both report: usage, tenants and their keys, and evidence."""
