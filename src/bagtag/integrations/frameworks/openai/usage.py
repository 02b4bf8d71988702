"""OpenAI's token counts, which have two sets of names."""

from bagtag.integrations.frameworks.model_apis.fields import count, get
from bagtag.tracing.records import Usage


def read_usage(usage: object) -> Usage | None:
    """The `usage` of a chat completion, a text completion, a response or embeddings."""
    if get(usage, "prompt_tokens") is None and get(usage, "completion_tokens") is None:
        read, written = "input_tokens", "output_tokens"
    else:
        read, written = "prompt_tokens", "completion_tokens"
    input_tokens, output_tokens = count(usage, read), count(usage, written)
    if input_tokens is None and output_tokens is None:
        return None
    reasoning = count(usage, f"{written}_details", "reasoning_tokens")
    # xAI counts reasoning beside the output, and not within it. The total shows which is meant.
    if reasoning and count(usage, "total_tokens") == (input_tokens or 0) + (output_tokens or 0) + reasoning:
        output_tokens = (output_tokens or 0) + reasoning
    return Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        # The second name is DeepSeek's.
        cache_read_tokens=(
            count(usage, f"{read}_details", "cached_tokens") or count(usage, "prompt_cache_hit_tokens")
        ),
        cache_write_tokens=count(usage, f"{read}_details", "cache_write_tokens"),
        reasoning_tokens=reasoning,
    )
