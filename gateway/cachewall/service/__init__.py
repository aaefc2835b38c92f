"""A running gateway: its parts put together, its background work, its gauges, its reloads and its worker processes."""
