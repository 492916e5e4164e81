"""Testing retrieval heads by ablating them.

One ablation goes from job.py (the request) through workloads.py (the questions) and head_sets.py
(the heads) to stage.py, which hands them to the runner and grades the replies.
"""
