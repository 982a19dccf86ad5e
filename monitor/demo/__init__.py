"""A small simulated federation, for `ckptmon demo`."""
