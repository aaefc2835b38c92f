"""Black-box checks of any endpoint, sent and read by the same code as the gateway's own probes."""
