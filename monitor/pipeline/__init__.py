"""The way of a checkpoint: intake, backlog, reading, recording."""
