"""HTTP clients, which carry the context to trusted hosts."""
