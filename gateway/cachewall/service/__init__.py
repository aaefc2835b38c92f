"""A running gateway: its parts put together, its reloads and its workers."""
