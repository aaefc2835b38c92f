"""What the operator sees. It never holds a prompt, a reply, a credential or a salt."""
