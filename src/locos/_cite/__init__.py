"""Where an answer came from: citations (start at job.py) and explanations (explain.py)."""
