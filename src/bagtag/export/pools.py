"""Kept only until the Langfuse sink has moved to `Sink`."""


def watch_worker() -> bool:
    return True
