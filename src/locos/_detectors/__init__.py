"""Pure functions from tapped attention rows to a score per head."""
