"""The scripted model of `bagtag.cli.demo.models`, for four more frameworks.

Each module imports its framework and has one class, `ScriptedModel(*script)`.
"""

INPUT_TOKENS, OUTPUT_TOKENS, CACHED_TOKENS = 30, 5, 20
"""What each reply says that it used. The input includes what was read from the cache."""
