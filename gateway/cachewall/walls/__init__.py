"""The logic of each wall, with no sockets, no clock and no knowledge of any JSON."""
