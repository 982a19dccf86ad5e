"""Rules about one stream's checkpoints."""
