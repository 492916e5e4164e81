"""Finding retrieval heads. Start at job.py."""
