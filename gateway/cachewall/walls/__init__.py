"""One module per wall: no sockets, no clock, no knowledge of any JSON."""
