"""A smaller KV cache: choosing a budget, and applying it. Start at job.py."""
