"""Works out who is calling, by API key or JWT, and which routes that tenant may use."""
