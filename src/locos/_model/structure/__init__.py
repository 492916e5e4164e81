"""A model's parts, found by watching it run."""
