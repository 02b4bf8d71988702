"""OpenAI's token counts, which have two sets of names."""

from bagtag.integrations.frameworks.model_apis.fields import fields_of, total
from bagtag.tracing.records import Usage


def read_usage(usage: object) -> Usage | None:
    """The `usage` of a chat completion, a text completion, a response or embeddings."""
    counts = fields_of(usage)
    read, written = "prompt_tokens", "completion_tokens"
    if counts.get(read) is None and counts.get(written) is None:
        read, written = "input_tokens", "output_tokens"
    input_tokens, output_tokens = counts.get(read), counts.get(written)
    if input_tokens is None and output_tokens is None:
        return None
    cache = fields_of(counts.get(f"{read}_details"))
    reasoning = fields_of(counts.get(f"{written}_details")).get("reasoning_tokens")
    # xAI counts reasoning beside the output, and not within it. The total shows which is meant.
    if reasoning and counts.get("total_tokens") == total(input_tokens, output_tokens, reasoning):
        output_tokens = total(output_tokens, reasoning)
    return Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        # The second name is DeepSeek's.
        cache_read_tokens=cache.get("cached_tokens") or counts.get("prompt_cache_hit_tokens"),
        cache_write_tokens=cache.get("cache_write_tokens"),
        reasoning_tokens=reasoning,
    )
