"""What is there, what belongs together, and what is complete."""
