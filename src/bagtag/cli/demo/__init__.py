"""`bagtag demo`."""
