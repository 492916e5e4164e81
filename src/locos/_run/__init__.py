"""A run: its folder and journal, and the runner that computes what the journal lacks."""
