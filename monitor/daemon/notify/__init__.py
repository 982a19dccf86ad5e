"""Send new findings to people."""
