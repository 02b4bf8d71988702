"""The request context: its model, how contexts merge, and where one applies."""
