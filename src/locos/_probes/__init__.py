"""Facts, filler and users' files, as text with character spans."""
