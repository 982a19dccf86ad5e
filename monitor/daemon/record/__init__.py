"""What a checkpoint or a round writes into the history."""
