"""The queue of checkpoints to record, and the workers that take them from it."""
