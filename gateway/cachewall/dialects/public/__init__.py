"""Public prefixes: what the operator has declared, finding that in a request, and marking what follows it."""
