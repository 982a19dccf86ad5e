"""Private copies of checkpoints, which outlive the trainer's clean-up."""
