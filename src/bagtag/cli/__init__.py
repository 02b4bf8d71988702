"""The `bagtag` command."""
