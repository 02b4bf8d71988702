"""LangChain's `usage_metadata`, of a whole reply or of a stream's chunks."""

from collections.abc import Mapping, Sequence
from typing import Any

from bagtag.integrations.frameworks.model_apis.fields import count, total, total_usage
from bagtag.tracing.records import Usage

Counts = Mapping[str, Any]

_PRICED_TIERS = ("priority", "flex")


def read_usage(counts: Counts) -> Usage:
    usage = Usage(counts.get("input_tokens"), counts.get("output_tokens"))
    if read := counts.get("input_token_details"):
        usage.cache_read_tokens = _in_any_tier(read, "cache_read")
        usage.cache_write_1h_tokens = count(read, "ephemeral_1h_input_tokens")
        # Where writes are counted by how long they are kept, the plain count may be zero.
        by_lifetime = total(count(read, "ephemeral_5m_input_tokens"), usage.cache_write_1h_tokens)
        usage.cache_write_tokens = by_lifetime or _in_any_tier(read, "cache_creation")
    if written := counts.get("output_token_details"):
        usage.reasoning_tokens = _in_any_tier(written, "reasoning")
    return usage


def _in_any_tier(details: object, name: str) -> int | None:
    """For OpenAI's other prices, LangChain puts the tier before the name."""
    return total(count(details, name), *(count(details, f"{tier}_{name}") for tier in _PRICED_TIERS))


def read_streamed_usage(of_chunks: Sequence[Counts]) -> Usage | None:
    return total_usage(map(read_usage, unrepeated(of_chunks)))


def unrepeated(of_chunks: Sequence[Counts]) -> list[Counts]:
    """LangChain means each chunk's usage as an addition, but many servers send the totals so far.

    The input is billed once, so a chunk that counts all of it again replaces the chunks before it.
    """
    kept: list[Counts] = []
    input_so_far = 0
    for counts in of_chunks:
        input_tokens = count(counts, "input_tokens") or 0
        if input_tokens and input_tokens == input_so_far:
            kept = [counts]
        else:
            kept.append(counts)
            input_so_far += input_tokens
    return kept
