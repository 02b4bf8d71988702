"""The places that spans are sent to."""
