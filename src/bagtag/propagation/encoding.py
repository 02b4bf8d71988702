"""Moved to `baggage`."""

from bagtag.propagation.baggage import members_of as members_of
