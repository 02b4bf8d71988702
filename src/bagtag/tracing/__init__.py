"""Spans: the run lifecycle, stamping, and what is recorded."""
