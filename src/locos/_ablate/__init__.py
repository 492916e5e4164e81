"""Proving retrieval heads by ablating them. Start at job.py."""
