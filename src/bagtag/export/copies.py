"""Kept only until the other sinks import `sizes`."""

from bagtag.export.sizes import size_of as size_of
