"""Find the checkpoints in a watched folder, and tell when each is complete."""
