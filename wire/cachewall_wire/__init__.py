"""HTTP plumbing that the gateway and the backend share: errors, bodies, disconnects, listening."""
