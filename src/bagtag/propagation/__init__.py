"""The context on the wire, and who is trusted with it."""
