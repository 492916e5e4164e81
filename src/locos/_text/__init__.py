"""Probes as text and as tokens, and the reading and grading of replies."""
