"""Logs, metrics and traces for the operator. None of them ever holds a prompt, a reply, a credential or a salt."""
