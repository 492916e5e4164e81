"""Probes as token ids, and the grading of answers."""
