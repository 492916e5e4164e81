"""Seeing into attention: the tap, the rows that it shows, and their gradients."""
