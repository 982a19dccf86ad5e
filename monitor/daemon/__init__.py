"""The long-running process: watch folders, take snapshots, compare, and record."""
