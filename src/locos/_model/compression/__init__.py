"""A KV cache in which some heads keep only the two ends of a text."""
