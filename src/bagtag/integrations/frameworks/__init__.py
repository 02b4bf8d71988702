"""Agent frameworks and model clients."""
