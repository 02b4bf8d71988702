"""Servers, where a request begins."""
