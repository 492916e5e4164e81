"""Probes as text and as tokens, their batching, and the parsing and grading of replies."""
