"""A smaller KV cache, in which most KV heads *stream*: they keep only the first and last tokens.

job.py has the entry points. study.py chooses which heads stream, on the prompts of prompts.py and
with the measurements of budgets.py. cache.py applies that choice to a user's own calls.
"""
