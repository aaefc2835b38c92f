"""A running gateway: its parts put together, its gauges, its reloads and its worker processes."""
