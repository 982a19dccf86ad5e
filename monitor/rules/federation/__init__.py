"""Rules about a federation's rounds."""
