"""The keys under which the hooks record facts about a client's update in its file's metadata."""

EXAMPLES = "ckptmon.examples"
"""The weight that the client asked for, usually its number of examples."""
LEFT_OUT = "ckptmon.left_out"
"""Why the aggregator did not use the update."""
