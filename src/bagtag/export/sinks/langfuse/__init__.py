"""Langfuse as a destination.

`sink` puts all the `outlets` of a provider under one `router`, which keeps tenants apart with the help of
`tenants` and `late`. `selection` picks the spans, `mapper` gives them Langfuse's names, and `poster` sends.
"""
