"""`bagtag.feedback`: finding the trace of a request, and recording a rating in it."""
