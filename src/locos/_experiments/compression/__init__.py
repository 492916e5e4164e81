"""Which KV heads need the whole context, and what it costs to shorten the others' cache."""
