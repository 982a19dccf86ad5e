"""Where bytes are, and how they are read."""
