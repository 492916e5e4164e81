"""The locos command."""
