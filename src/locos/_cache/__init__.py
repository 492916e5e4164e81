"""A smaller KV cache. Some KV heads *stream*: they keep only the first and the last tokens. The
others keep their context in few bits.

job.py has the entry points. study.py and search.py choose a plan, on the prompts of prompts.py and
with the measurements of budgets.py. cache.py and block.py apply it to a user's own calls.
"""
