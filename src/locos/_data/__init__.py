"""Users' files, published data sets, built-in probes and tasks."""
