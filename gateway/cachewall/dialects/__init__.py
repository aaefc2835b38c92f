"""One module per wire format: where its text, tools, usage, ids and errors are."""
