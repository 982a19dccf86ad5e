"""Save a federation's rounds from inside the aggregator."""
