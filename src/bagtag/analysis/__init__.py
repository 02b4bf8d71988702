"""What finished spans mean: which belong together, how a request ended, and which calls were billed.

The local store applies these rules as it writes and `query` applies them as it reads, so both agree.
"""
