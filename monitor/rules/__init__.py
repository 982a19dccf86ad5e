"""From diffs to findings. Pure functions."""
