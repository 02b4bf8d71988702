"""One way to call any agent."""
