"""The Python interface. A model that is handed in comes back as it was."""
