"""The questions asked before a checkpoint is promoted: are its values right, will it load, did its behaviour change."""
