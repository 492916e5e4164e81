"""The run folder: its format, atomic writes and resumable work."""
